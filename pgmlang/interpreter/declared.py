"""The model so far, and the declarations that made it. Replacing one reads them all again."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from pgmlang.compiler.acyclic import require_acyclic
from pgmlang.compiler.declare import Declarer
from pgmlang.compiler.draft import Draft, Replacing
from pgmlang.compiler.evaluator import Context
from pgmlang.compiler.lower import Network
from pgmlang.compiler.values import Deferred, Value
from pgmlang.errors import Error, Span
from pgmlang.interpreter.program import Step
from pgmlang.interpreter.registry import BUILT_INS
from pgmlang.ir.model import Model
from pgmlang.syntax import tree


class Entry(NamedTuple):
    """A declaration, with the turn that made it and the `let`s that it saw."""

    step: Step
    turn: int
    lets: Mapping[str, Value]


@dataclass(frozen=True)
class Declared:
    """`consts` override the values that `const` statements give."""

    consts: Mapping[str, Value]
    draft: Draft = field(default_factory=Draft)
    history: tuple[Entry, ...] = ()

    @cached_property
    def model(self) -> Model:
        return self.draft.freeze()

    @cached_property
    def network(self) -> Network:
        return Network(self.model)

    def extended(self, entries: Sequence[Entry], errors: list[Error], remark: Callable[[str, Span], None]) -> Declared:
        """With more declarations. One that fails adds to `errors`, and puts the names it defines in doubt."""
        draft, history, consts = self.draft.copy(), list(self.history), dict(self.consts)
        for entry in entries:
            statement = entry.step.statement
            try:
                try:
                    _declare(draft, entry, consts)
                    history.append(entry)
                except Replacing as replacing:
                    consts.pop(replacing.key, None)
                    history = _reordered(history, entry, draft.names[replacing.key].statement)
                    draft = _reread(draft.emptied(), history, entry, consts, remark)
            except (Error, Deferred) as fault:
                errors += [located(fault, statement.span)] if isinstance(fault, Error) else []
                _doubt(draft, statement)
            for text, span in entry.step.model.remarks if entry.step.model else ():
                remark(text, span)
        declared = Declared(consts, draft, tuple(history))
        try:
            require_acyclic(declared.model)
        except Error as cycle:
            errors.append(cycle)
            draft.is_partial = True
        return declared


def located(error: Error, statement: Span) -> Error:
    """Give the error a place if it has none, and name its statement's first line if that is another."""
    error.span = error.span or statement
    places = [error.span, *(span for _, span in error.notes)]
    if not any(span.source is statement.source and span.line == statement.line for span in places):
        error.note("in the statement that begins here", statement)
    return error


def _declare(draft: Draft, entry: Entry, consts: Mapping[str, Value]) -> None:
    statement, _, imported = entry.step
    assert not isinstance(statement, tree.Command)
    draft.turn, draft.statement = entry.turn, statement
    declarer = Declarer(Context(draft, entry.lets, BUILT_INS), consts)
    declarer.include(imported.model, statement.span) if imported else declarer.declare(statement)


def _defined_by(statement: tree.Statement) -> str | None:
    if isinstance(statement, tree.Const | tree.Variable | tree.Template):
        return statement.name.text
    return statement.alias.text if isinstance(statement, tree.Use) and statement.alias else None


def _doubt(draft: Draft, statement: tree.Statement) -> None:
    draft.is_partial = True
    draft.is_open |= isinstance(statement, tree.Import | tree.Use)
    draft.doubtful.update(statement.names if isinstance(statement, tree.Unreadable) else [_defined_by(statement) or ""])


def _reordered(history: list[Entry], new: Entry, old: object) -> list[Entry]:
    """The new declaration goes just before the one that it replaces, with the later ones that it needs."""
    at = next(i for i, entry in enumerate(history) if entry.step.statement is old)
    rest: list[Entry] = []
    moved, needed = [new], tree.names_in(new.step.statement) - {_defined_by(new.step.statement)}
    for entry in reversed(history[at:]):
        if _defined_by(entry.step.statement) in needed:
            moved.insert(0, entry)
            needed |= tree.names_in(entry.step.statement)
        else:
            rest.insert(0, entry)
    return history[:at] + moved + rest


def _reread(
    draft: Draft,
    history: list[Entry],
    new: Entry,
    consts: Mapping[str, Value],
    remark: Callable[[str, Span], None],
) -> Draft:
    """A table that no longer fits is set aside, as a query then says that it lacks one. Anything else that
    no longer fits would change answers unseen, so it refuses the replacement."""
    for entry in history:
        statement = entry.step.statement
        inner = statement.declaration if isinstance(statement, tree.Repeated) else statement
        is_table = isinstance(inner, tree.Table | tree.Function) and entry is not new
        try:
            _declare(draft, entry, consts)
        except Error as error:
            if entry is new:
                raise
            if not is_table:
                refusal = Error(
                    f"with this replacement, {error.message}", new.step.statement.span, "nothing has changed"
                )
                raise refusal.note("in this earlier statement", statement.span) from None
            remark(f"{statement.span.brief} no longer fits, and is set aside", statement.span)
    return draft
