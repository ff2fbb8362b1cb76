"""`interval` and `std_error`: how a number varies over the posterior of a fit."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import isqrt
from typing import Any

import numpy as np

from pgmlang.calls.bayesian import BAYES_HINT
from pgmlang.elaborate import values
from pgmlang.errors import Error
from pgmlang.families.dirichlet import Dirichlet
from pgmlang.families.normal_wishart import NormalWishart
from pgmlang.ir.answer import Answer
from pgmlang.ir.arrays import Floats
from pgmlang.ir.learned import Learned
from pgmlang.methods import SEED, Option, whole
from pgmlang.passes.complete import learned_params
from pgmlang.runtime.call import Invocation
from pgmlang.runtime.declared import Declared
from pgmlang.runtime.registry import built_in
from pgmlang.runtime.signatures import Takes
from pgmlang.runtime.state import Draw
from pgmlang.runtime.tracing import Tracer
from pgmlang.syntax import tree

_DRAWS = 2000
_OPTIONS = {"draws": whole("the number of draws", 20), "seed": SEED}


def _one_number(call: Invocation) -> Answer:
    answer: Answer = call["number"]
    number = values.as_numbers(answer.value, span := call.nodes["number"].span)
    if number.shape or not number.is_constant:
        raise Error(f"expected a number, but this is {values.describe(number)}", span, "write interval(P(A = a), 0.95)")
    return answer


def _plain_numbers(call: Invocation) -> Answer:
    answer: Answer = call["number"]
    if not values.is_plain(answer.value):
        span = call.nodes["number"].span
        hint = f"ask about it, as in std_error(expect({span.brief}))"
        raise Error(f"expected numbers, but this is {values.describe(answer.value)}", span, hint)
    return answer


@built_in(
    "interval(query, 0.95)",
    "The central interval of a number, over the posterior",
    {"number": Takes.ANSWER, "mass": Option("the probability of an interval", 0, 1)},
    _one_number,
    optional=["mass"],
    options=_OPTIONS,
)
def interval(call: Invocation, answer: Answer) -> Answer:
    """The central interval, from draws of the numbers. Its ends' errors are the binomial spread of their ranks."""
    node, mass, draws = call.nodes["number"], call.get("mass", 0.95), call.get("draws", _DRAWS)
    results, estimate = _over_posterior(call, node, answer, draws, call.random())
    tails = np.array([(1 - mass) / 2, (1 + mass) / 2])
    spread = np.sqrt(tails * (1 - tails) / draws)
    low, ends, high = np.quantile(
        results, np.clip([tails - spread, tails, tails + spread], 0, 1), method="inverted_cdf"
    )
    errors = [0.0 if a == b else (b - a) / 2 for a, b in zip(low.tolist(), high.tolist(), strict=True)]
    return estimate._replace(value=ends.tolist(), std_error=errors if answer.is_exact else None)


@built_in(
    "std_error(number)",
    "A sampler's standard error, or the posterior sd of a fitted number",
    {"number": Takes.ANSWER},
    _plain_numbers,
    options=_OPTIONS,
)
def std_error(call: Invocation, answer: Answer) -> Answer:
    """A sampler's own error; or the posterior sd, whose error from n draws is sd((x - mean)^2) / (2 sd sqrt n)."""
    node, draws, declared = call.nodes["number"], call.get("draws", _DRAWS), call.runtime.state.declared
    plain = values.to_python(answer.value)
    if answer.std_error is not None:
        return Answer(answer.std_error, answer.method, answer.quality, standing=answer.standing, given=answer.given)
    if answer.is_certain and not declared.is_fitted:
        return answer._replace(value=_shaped(plain, iter([0] * len(_numbers(plain, node)))))
    if not answer.is_fitted or not answer.is_exact:
        hint = "a sampler's own result has one, and so has an exact answer after fit(data, estimate = bayes)"
        raise Error(f"{node.span.brief} has no standard error", node.span, hint)
    if declared.fit_method == "vb":
        hint = "with hidden values the posterior is variational, and too narrow; compare fits to resampled data"
        raise Error(f"the standard error of {node.span.brief} is not known", node.span, hint)
    results, estimate = _over_posterior(call, node, answer, draws, call.random())
    if not np.isfinite(results).all():
        raise Error(
            f"{node.span.brief} can be infinite, so it has no standard error", node.span, "ask for its interval"
        )
    shifted = results - results[0]  # so that a constant's is exactly 0
    sd, squares = shifted.std(axis=0, ddof=1), (shifted - shifted.mean(axis=0)) ** 2
    errors = squares.std(axis=0) / (2 * np.where(sd > 0, sd, 1) * np.sqrt(draws))
    return estimate._replace(value=_shaped(plain, iter(sd.tolist())), std_error=_shaped(plain, iter(errors.tolist())))


def _numbers(plain: Any, node: tree.Expr) -> list[float]:
    """Those of a value, in order. An impossible row has none."""
    if isinstance(plain, dict | list):
        return [one for item in (plain.values() if isinstance(plain, dict) else plain) for one in _numbers(item, node)]
    if isinstance(plain, str):
        raise Error(
            f"expected numbers, but this holds the text {plain}", node.span, "pick a number with .name or [key]"
        )
    return [] if plain is None else [plain]


def _shaped(plain: Any, numbers: Iterator[float]) -> Any:
    if isinstance(plain, dict):
        return {key: _shaped(item, numbers) for key, item in plain.items()}
    if isinstance(plain, list):
        return [_shaped(item, numbers) for item in plain]
    return None if plain is None else next(numbers)


def _over_posterior(
    call: Invocation, node: tree.Expr, answer: Answer, draws: int, random: np.random.Generator
) -> tuple[Floats, Answer]:
    """The (draws, numbers) of the node, whose present answer is given; and an answer to hold a summary of them."""
    runtime, state = call.runtime, call.runtime.state
    has_posterior = _require_posterior(call, node, answer)
    results = np.empty((draws, len(_numbers(values.to_python(answer.value), node))))
    for at in range(draws):
        draw = Draw(state.declared.learned, _drawn(state.declared, random), {})
        drawn = state._replace(declared=state.declared.with_draw(draw.drawn))
        rerun = replace(runtime, state=drawn, draw=draw, remark=lambda text, span: None)
        result = Tracer.of(rerun, call.evaluator.ask, call.evaluator.scope).answer(node)
        _refuse_fixed(node, result)
        if rerun.state.declared is not drawn.declared:
            raise Error(f"{node.span.brief} changes the model", node.span, "fit it in a statement of its own")
        if len(numbers := _numbers(values.to_python(result.value), node)) != results.shape[1]:
            raise Error(f"the shape of {node.span.brief} changes from draw to draw", node.span, "ask about one number")
        results[at] = numbers
        runtime.progress(f"{call.node.name.text}: draw {at + 1:,} of {draws:,}")
    if not all(has_posterior) and (results == results[0]).all(axis=0).any():
        raise Error(f"{node.span.brief} rests on fitted numbers that have no posterior", node.span, BAYES_HINT)
    estimate = Answer(None, "monte_carlo", "estimate", given=answer.given, standing=answer.standing)
    return results, estimate.built_on([answer.without_fit()])


def _require_posterior(call: Invocation, node: tree.Expr, answer: Answer) -> Sequence[bool]:
    """Refuse what draws would get wrong, and say which fitted tables, params and factors have a posterior."""
    declared, learned = call.runtime.state.declared, call.runtime.state.declared.learned
    if call.runtime.draw:
        hint = "keep its value first, with a `let` of its own"
        raise Error(f"{call.node.name.text} cannot be computed again for each draw", call.node.span, hint)
    declared.require_current_fit()
    has_posterior = [table.posterior is not None for table in declared.learned_tables.values()]
    for name, param in learned_params(declared.model, learned).items():
        has_posterior.append(param.posterior is not None or name in learned.jointly_normal)
    if not any(has_posterior):
        raise Error("the model's numbers have no posterior", call.node.span, BAYES_HINT)
    if not answer.is_fitted:
        hint = "ask about a param, a table or a query; if a `let` came before the fit, run it again"
        raise Error(f"{node.span.brief} does not vary with the fitted numbers", node.span, hint)
    _refuse_fixed(node, answer)
    for name in sorted(tree.names_in(node) & call.evaluator.loops.keys()):
        over, walked = call.evaluator.loops[name]
        if any(one.is_fitted for one in walked):
            hint = f"walk their places, as in [{call.node.name.text}(x[i]) for i in 1..size(x)]"
            raise Error(f"{name} holds a fitted number as a constant", over.span, hint)
    return has_posterior + [False] * bool(learned.factors)


def _refuse_fixed(node: tree.Expr, answer: Answer) -> None:
    if answer.fixed_at:
        hint = "name it with `let` and use that in the query itself; or, if it is meant to be fixed, write its digits"
        error = Error(f"{node.span.brief} rests on a fitted number that is held as a constant", node.span, hint)
        raise error.note("it is held here", answer.fixed_at)


def _drawn(declared: Declared, random: np.random.Generator) -> Learned:
    learned, drawn = declared.learned, {}
    # Those that a later statement has replaced come last: a `let` may still rest on them.
    for child, table in {**declared.learned_tables, **learned.tables}.items():
        if table.posterior is not None and table.family:
            own = NormalWishart.of(
                table.posterior.reshape(-1, table.posterior.shape[-1]), isqrt(table.values.shape[-1])
            )
            table = table._replace(values=own.draw(random).reshape(table.values.shape))
        elif table.posterior is not None:
            table = table._replace(values=Dirichlet().sample(table.posterior, ..., random))
        drawn[child] = table
    params = dict(learned.params)
    for name, param in params.items():
        if param.posterior is not None:
            chances = Dirichlet().sample(param.posterior, ..., random)
            params[name] = param._replace(values=chances if chances.shape == param.values.shape else chances[..., 0])
    if learned.covariance is not None:
        noise = np.linalg.cholesky(learned.covariance) @ random.normal(size=len(learned.covariance))
        for name in learned.jointly_normal:
            mean = params[name].values
            params[name], noise = (
                params[name]._replace(values=mean + noise[: mean.size].reshape(mean.shape)),
                noise[mean.size :],
            )
    return learned._replace(tables=drawn, params=params)
