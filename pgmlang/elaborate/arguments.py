"""Sorts the arguments of a call into plain ones and named options."""

from collections.abc import Collection, Sequence

from pgmlang.errors import Error, did_you_mean, listing
from pgmlang.syntax import tree


def option_name(argument: tree.Equation | tree.Weighting) -> str:
    return argument.left.text if isinstance(argument.left, tree.Name) else argument.left.span.brief


def split_options(call: tree.Call, options: Collection[str] = ()) -> tuple[list[tree.Expr], dict[str, tree.Expr]]:
    plain: list[tree.Expr] = []
    named: dict[str, tree.Expr] = {}
    for argument in call.arguments:
        if not isinstance(argument, tree.Equation | tree.Weighting):
            plain.append(argument)
            continue
        name = option_name(argument)
        if name not in options or isinstance(argument, tree.Weighting):
            usual = f"it takes {listing(options)}" if options else "evidence goes after |, and == compares"
            hint = did_you_mean(name, options, usual)
            raise Error(f"{call.name.text} has no option {name}", argument.left.span, hint)
        if name in named:
            raise Error(f"{name} is given twice", argument.span, "remove one")
        named[name] = argument.right
    return plain, named


def require_count(call: tree.Call, plain: Sequence[object], least: int, most: int | None, usage: str) -> None:
    if len(plain) < least or (most is not None and len(plain) > most):
        amount = "few" if len(plain) < least else "many"
        raise Error(f"too {amount} arguments for {call.name.text}", call.span, f"it is written {usage}")


def refuse_query_parts(call: tree.Call) -> None:
    if call.given:
        raise Error(
            f"{call.name.text} takes no evidence",
            call.given[0].span,
            "`|` belongs in a query such as P(A | B = b)",
        )
    if call.using:
        raise Error(f"{call.name.text} has no methods", call.using.span, "`using` belongs after a query")
