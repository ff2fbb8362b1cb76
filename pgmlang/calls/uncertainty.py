"""`summary`, `interval` and `std_error`: how sure a fit is."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import takewhile
from math import isfinite, isqrt
from statistics import NormalDist
from typing import Any

import numpy as np

from pgmlang.calls.varying import DeltaMethod, Varying, errors_of, has_posteriors, numbers_of, shaped
from pgmlang.elaborate import values
from pgmlang.errors import Error
from pgmlang.families.normal_wishart import NormalWishart
from pgmlang.ir.answer import FIELDS, Answer, collected
from pgmlang.ir.arrays import Bools, Floats
from pgmlang.ir.learned import Errors
from pgmlang.ir.operations import special
from pgmlang.methods import SEED, Option, whole
from pgmlang.passes.complete import learned_params
from pgmlang.runtime import bases
from pgmlang.runtime.call import Invocation
from pgmlang.runtime.declared import Declared
from pgmlang.runtime.estimates import LOG, Estimates, estimates_of, standard_errors, table_names
from pgmlang.runtime.registry import built_in
from pgmlang.runtime.signatures import Takes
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
    if isinstance(answer.value, dict) and {"loglik", "converged"} <= answer.value.keys():
        raise Error("this is the report of a fit", call.nodes["number"].span, "for its numbers, write summary()")
    if not values.is_plain(answer.value):
        span = call.nodes["number"].span
        hint = f"ask about it, as in std_error(expect({span.brief}))"
        raise Error(f"expected numbers, but this is {values.describe(answer.value)}", span, hint)
    return answer


@built_in(
    "interval(query, 0.95)",
    "The central interval of a fitted number",
    {"number": Takes.ANSWER, "mass": Option("the probability of an interval", 0, 1)},
    _one_number,
    optional=["mass"],
    options=_OPTIONS,
)
def interval(call: Invocation, answer: Answer) -> Answer:
    """From draws of a posterior, its ends' errors are the binomial spread of their ranks."""
    varying, mass, draws = (
        Varying(call, call.nodes["number"], answer),
        call.get("mass", 0.95),
        call.get("draws", _DRAWS),
    )
    if not any(has_posteriors(varying.declared)):
        ends = DeltaMethod(varying).intervals(_quantile(mass))[:, 0]
        return varying.summarising(*_large_sample(varying.declared))._replace(value=_or_null(ends))
    results, estimate = varying.draws(draws), varying.summarising("monte_carlo", "estimate")
    tails = np.array([(1 - mass) / 2, (1 + mass) / 2])
    spread = np.sqrt(tails * (1 - tails) / draws)
    low, ends, high = np.quantile(
        results, np.clip([tails - spread, tails, tails + spread], 0, 1), method="inverted_cdf"
    )
    errors = [0.0 if a == b else (b - a) / 2 for a, b in zip(low.tolist(), high.tolist(), strict=True)]
    return estimate._replace(value=ends.tolist(), std_error=errors if answer.is_exact else None)


@built_in(
    "std_error(number)",
    "A sampler's standard error, or that of a fitted number",
    {"number": Takes.ANSWER},
    _plain_numbers,
    options=_OPTIONS,
)
def std_error(call: Invocation, answer: Answer) -> Answer:
    """A sampler's own error; or the posterior sd, whose error from n draws is sd((x - mean)^2) / (2 sd sqrt n)."""
    node, draws, declared = call.nodes["number"], call.get("draws", _DRAWS), call.declared
    plain = values.to_python(answer.value)
    if answer.std_error is not None:
        return Answer(answer.std_error, answer.method, answer.quality, standing=answer.standing, given=answer.given)
    if answer.is_certain and not declared.is_fitted:
        return answer._replace(value=shaped(plain, iter([0] * len(numbers_of(plain, node)))))
    if not answer.is_fitted or not answer.is_exact:
        hint = "a sampler's own result has one, and so has an exact answer after a fit"
        raise Error(f"{node.span.brief} has no standard error", node.span, hint)
    varying = Varying(call, node, answer)
    if not any(has_posteriors(declared)):
        sd = _or_null(DeltaMethod(varying).sd)
        return varying.summarising(*_large_sample(declared))._replace(value=shaped(plain, iter(sd)))
    results, estimate = varying.draws(draws), varying.summarising("monte_carlo", "estimate")
    if not np.isfinite(results).all():
        raise Error(
            f"{node.span.brief} can be infinite, so it has no standard error", node.span, "ask for its interval"
        )
    shifted = results - results[0]  # so that a constant's is exactly 0
    sd, squares = shifted.std(axis=0, ddof=1), (shifted - shifted.mean(axis=0)) ** 2
    errors = squares.std(axis=0) / (2 * np.where(sd > 0, sd, 1) * np.sqrt(draws))
    return estimate._replace(value=shaped(plain, iter(sd.tolist())), std_error=shaped(plain, iter(errors.tolist())))


@built_in(
    "summary(expression, level = 0.95)",
    "Each fitted number, or each number of an expression, with its standard error and interval",
    {"number": Takes.ANSWER},
    lambda call: _plain_numbers(call) if "number" in call.nodes else None,
    optional=["number"],
    options={"level": Option("the level", 1e-9, 1 - 1e-9), **_OPTIONS},
)
def summary(call: Invocation, answer: Answer | None) -> Answer:
    declared, level = call.declared, call.get("level", 0.95)
    if answer is None:
        return _of_all(call, level)
    varying, plain = Varying(call, call.nodes["number"], answer), values.to_python(answer.value)
    name = node.text if isinstance(node := varying.node, tree.Name) and not call.evaluator.scope.names else None
    if name in learned_params(declared.model, declared.learned):
        whole = _of_all(call, level, name)
        return whole._replace(value=shaped(plain, iter(whole.value.values())))
    if any(has_posteriors(declared)):
        columns, whole = (
            _of_draws(varying.draws(call.get("draws", 2 * _DRAWS)), level),
            varying.summarising("monte_carlo", "estimate"),
        )
    else:
        delta, whole = DeltaMethod(varying), varying.summarising(*_large_sample(declared))
        columns = np.vstack([varying.numbers, delta.sd, delta.intervals(_quantile(level))])
    return whole._replace(value=shaped(plain, _rows(columns)), axes=answer.axes)


def _quantile(level: float) -> float:
    return NormalDist().inv_cdf(min((1 + level) / 2, 1 - 1e-16))


def _large_sample(declared: Declared) -> tuple[str, str]:
    """The method and the quality of errors from the curvature at a peak."""
    return "laplace" if declared.fit_method == "vb" else "observed_information", "approximate"


def _rows(columns: Floats) -> Iterator[dict[str, float | None]]:
    return (dict(zip(FIELDS, _or_null(row), strict=True)) for row in columns.T)


def _or_null(numbers: Floats) -> list[float | None]:
    return [number if isfinite(number) else None for number in numbers.tolist()]


def _of_draws(draws: Floats, level: float) -> Floats:
    with np.errstate(invalid="ignore"):
        ends = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0, method="inverted_cdf")
        return np.vstack([draws.mean(axis=0), (draws - draws[0]).std(axis=0, ddof=1), ends])


def _of_all(call: Invocation, level: float, only: str | None = None) -> Answer:
    """A row for each fitted number, or for those of one param."""
    declared, rows, kinds = call.declared, dict[str, Any](), []
    declared.require_current_fit(of_params=True)
    params, variables = {param.name: param for param in declared.model.params}, declared.model.variables
    for key, estimates in estimates_of(declared).items():
        if isinstance(key, tuple) or only not in (None, key):
            continue
        table = None if isinstance(key, str) else declared.learned_tables[key]
        names = table_names(variables, table) if table else params[str(key)].names()
        is_variance = (estimates.links == LOG) & bool(table and table.family == "normal" and not table.numeric)
        columns, kind = _of_estimates(call, estimates, is_variance, level)
        if table and table.placeholders is not None:
            columns[:, np.repeat(table.placeholders.ravel(), table.values.shape[-1])] = np.nan
        if isinstance(key, str) and (unseen := declared.learned.params[key].placeholders) is not None:
            columns[:, unseen.ravel()] = np.nan
        rows |= {name: row for name, row in zip(names, _rows(columns), strict=True) if name}
        kinds.append(Answer(None, *kind))
    if not kinds:
        hint = (
            "for a free factor, ask about a query: summary(P(A = a))" if declared.is_fitted else "`fit` the model first"
        )
        raise Error("no param or table has been fitted", call.node.span, hint)
    inputs = [basis.without_fit() for basis in bases.of_numbers(declared)]
    return collected(rows, kinds).built_on(inputs)


def _of_estimates(
    call: Invocation, estimates: Estimates, is_variance: Bools, level: float
) -> tuple[Floats, tuple[str, str]]:
    """The four rows of numbers, with the method and the quality. A variance is given as its sd."""
    declared, key, means = call.declared, estimates.key, estimates.values.ravel()
    learned, quantile, tails = declared.learned, _quantile(level), np.array([[1 - level], [1 + level]]) / 2
    posterior = learned.params[key].posterior if isinstance(key, str) else learned.tables[key].posterior  # type: ignore[index]
    if posterior is not None and declared.fit_method != "vb" and is_variance.any():
        wishart = NormalWishart.of(posterior.reshape(-1, posterior.shape[-1]), isqrt(estimates.values.shape[-1]))
        random = np.random.default_rng(call.fixed_seed())
        draws = np.array([wishart.draw(random).ravel() for _ in range(call.get("draws", 2 * _DRAWS))])
        return _of_draws(np.sqrt(draws, out=draws, where=is_variance), level), ("monte_carlo", "estimate")
    if posterior is not None and declared.fit_method != "vb":  # a Dirichlet's marginals are betas
        totals = np.broadcast_to(posterior.sum(axis=-1, keepdims=True), posterior.shape)
        total = (totals if estimates.is_simplex else totals[..., 0]).ravel()
        ends = special("betaincinv")(means * total, (1 - means) * total, tails)
        return np.vstack([means, np.sqrt(means * (1 - means) / (total + 1)), ends]), ("exact", "exact")
    if key in learned.jointly_normal and learned.covariance is not None:
        first = sum(
            learned.params[name].values.size for name in takewhile(lambda name: name != key, learned.jointly_normal)
        )
        sd, kind = np.sqrt(np.diag(learned.covariance))[first : first + len(means)], ("exact", "exact")
    else:
        sd, kind = standard_errors(estimates, errors_of(declared).get(key, Errors())), _large_sample(declared)
    ends = np.where(np.isnan(sd), np.nan, [estimates.shifted(sign * quantile * sd) for sign in (-1, 1)])
    columns = np.vstack([means, sd, ends])
    columns[1, is_variance] /= 2 * np.sqrt(means[is_variance])
    columns[np.array([[0], [2], [3]]), is_variance] **= 0.5
    return columns, kind
