"""The calls that look at a model's numbers and at the posterior over them: `table`, `posterior` and `interval`."""

from __future__ import annotations

from typing import Any

import numpy as np

from pgmlang.compiler import values
from pgmlang.compiler.complete import all_plates, learned_params, learned_table, with_learned
from pgmlang.compiler.params import param_named
from pgmlang.compiler.posterior import no_values
from pgmlang.compiler.values import UNKNOWN, Deferred, Value
from pgmlang.compiler.variables import tabled
from pgmlang.errors import Error
from pgmlang.interpreter.call import Call
from pgmlang.interpreter.declared import Declared
from pgmlang.interpreter.queries import nested
from pgmlang.interpreter.registry import built_in
from pgmlang.ir.arrays import Floats
from pgmlang.ir.learned import Learned, LearnedTable
from pgmlang.ir.model import Kind, Param
from pgmlang.learn.gaussians import NormalWishart

_HINT = "fit with estimate = bayes, which needs free tables, `unit` or `simplex` probabilities, or linear means"
_DRAWS = 2000


def current_tables(declared: Declared) -> dict[int, LearnedTable]:
    """What has been learned and still holds, by child."""
    plates = all_plates(declared.model, declared.learned) if declared.learned.tables else []
    found = (learned_table(plate, at, declared.learned) for plate in plates for at in range(len(plate.scopes)))
    return {table.scope[-1]: table for table in found if table}


@built_in("posterior(A)", is_query=False)
def posterior(call: Call) -> Value:
    (node,), _ = call.arguments(1, 1)
    state = call.runtime.state
    param = param_named(call.evaluator, node)
    children = [] if param else tabled(call.evaluator, [node])[0].tolist()
    if state.is_vague or state.declared.draft.is_partial:
        return UNKNOWN
    if param:
        return _of_param(call, param)
    variables, tables = state.declared.model.variables, current_tables(state.declared)
    found = {}
    for table in [tables[child] for child in children if child in tables]:
        if table.posterior is not None:
            keys, d = [variables.domain(v).keys for v in table.scope], int(variables.dims[table.scope[-1]])
            leaves = (
                _normal_wisharts(table.posterior, d, variables.domain(table.scope[-1]).is_vector)
                if d
                else table.posterior.ravel().tolist()
            )
            found[variables.name(table.scope[-1])] = nested(leaves, keys[:-1] if d else keys)
    if not found:
        raise Error(f"{node.span.brief} has no posterior", node.span, _HINT)
    return found if len(found) > 1 else next(iter(found.values()))


@built_in("table(A)", is_query=False)
def table(call: Call) -> Value:
    """A series has one for x[t], and may have another for x[1]. Several variables name their factors."""
    node, *others = nodes = call.arguments(1, None)[0]
    state, children = call.runtime.state, tabled(call.evaluator, nodes)[0]
    if state.is_vague or state.declared.draft.is_partial:
        return UNKNOWN
    if others:
        return _factor_on(call, children.tolist())
    variables, found = state.declared.model.variables, {}
    for plate in with_learned(state.declared.model, state.declared.learned):
        for at in np.flatnonzero(np.isin(plate.scopes[:, -1], children)).tolist() if plate.kind.has_child else ():
            if plate.values is None:
                raise no_values(variables, plate, at)
            if not isinstance(plate.values, np.ndarray):
                raise Error("this table is too large to list", node.span, "ask P(...) for the rows that you want")
            scope = plate.scopes[at].tolist()
            names, domains = list(map(variables.name, scope)), list(map(variables.domain, scope))
            cells, keys, d = plate.values[at % len(plate.values)], [own.keys for own in domains], domains[-1].dims
            leaves = _normals(cells, d, domains[-1].is_vector) if d else cells.ravel().tolist()
            found[names[-1]], call.runtime.axes = nested(leaves, keys[:-1] if d else keys), tuple(names)
    if not found:
        raise Error(f"{node.span.brief} has no table", node.span, f"ask P({node.span.brief})")
    call.runtime.axes = call.runtime.axes if len(found) == 1 else ()
    return found if len(found) > 1 else next(iter(found.values()))


def _factor_on(call: Call, scope: list[int]) -> Value:
    """The product of the factors and energies on just these variables."""
    model, weights = call.runtime.state.declared.model, []
    for plate in with_learned(model, call.runtime.state.declared.learned):
        is_candidate = not plate.kind.has_child and len(plate.shape) == len(scope)
        for at in np.flatnonzero((np.sort(plate.scopes) == sorted(scope)).all(axis=1)).tolist() if is_candidate else ():
            if not isinstance(plate.values, np.ndarray):
                raise no_values(model.variables, plate, at)
            cells = plate.values[at % len(plate.values)].transpose([plate.scopes[at].tolist().index(v) for v in scope])
            with np.errstate(over="ignore"):
                weights.append(np.exp(-cells) if plate.kind is Kind.ENERGY else cells)
    if not weights:
        raise Error("no factor is on just these variables", call.node.span, "for a variable's table, name it alone")
    call.runtime.axes = tuple(map(model.variables.name, scope))
    found: Value = nested(np.prod(weights, axis=0).ravel().tolist(), [model.variables.domain(v).keys for v in scope])
    return found


def _normals(cells: Floats, d: int, is_vector: bool) -> list[Any]:
    rows = cells.reshape(-1, d + d * d)
    if is_vector:
        return [{"mean": row[:d].tolist(), "cov": row[d:].reshape(d, d).tolist()} for row in rows]
    return [{"mean": mean, "sd": variance**0.5} for mean, variance in rows.tolist()]


def _normal_wisharts(numbers: Floats, d: int, is_vector: bool) -> list[Any]:
    own = NormalWishart.of(numbers.reshape(-1, numbers.shape[-1]), d)
    mean, scale = (own.mean, own.scale) if is_vector else (own.mean[:, 0], own.scale[:, 0, 0])
    rows = zip(mean.tolist(), scale.tolist(), own.weight.tolist(), own.dof.tolist(), strict=True)
    return [dict(zip(("mean", "scale", "count", "dof"), row, strict=True)) for row in rows]


def _of_param(call: Call, param: Param) -> Value:
    declared = call.runtime.state.declared
    learned, params = declared.learned, learned_params(declared.model, declared.learned)
    own = params.get(param.name)
    if own and own.posterior is not None:
        counts: list[Any] = own.posterior.tolist()
        return (
            {"a": own.posterior[..., 0].tolist(), "b": own.posterior[..., 1].tolist()}
            if param.kind == "unit"
            else counts
        )
    if not own or param.name not in learned.jointly_normal or learned.covariance is None:
        raise Error(f"{param.name} has no posterior", call.node.span, _HINT)
    first = sum(
        learned.params[name].values.size for name in learned.jointly_normal[: learned.jointly_normal.index(param.name)]
    )
    sd = np.sqrt(np.diag(learned.covariance))[first : first + own.values.size]
    return {"mean": own.values.tolist(), "sd": sd.reshape(param.shape).tolist()}


def _dirichlet(counts: Floats, random: np.random.Generator) -> Floats:
    """Through logs of gammas, as a tiny count's gamma underflows."""
    logs = np.log(random.gamma(counts + 1)) + np.log1p(-random.random(counts.shape)) / counts
    weights = np.exp(logs - logs.max(axis=-1, keepdims=True))
    return np.array(weights / weights.sum(axis=-1, keepdims=True))


def _drawn(declared: Declared, tables: dict[int, LearnedTable], random: np.random.Generator) -> Learned:
    learned, dims, drawn = declared.learned, declared.model.variables.dims, {}
    for child, table in tables.items():
        if table.posterior is not None and dims[child]:
            own = NormalWishart.of(table.posterior.reshape(-1, table.posterior.shape[-1]), int(dims[child]))
            table = table._replace(values=own.draw(random).reshape(table.values.shape))
        elif table.posterior is not None:
            table = table._replace(values=_dirichlet(table.posterior, random))
        drawn[child] = table
    params = dict(learned.params)
    for name, param in params.items():
        if param.posterior is not None:
            chances = _dirichlet(param.posterior, random)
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


@built_in("interval(query, 0.95)", is_query=False)
def interval(call: Call) -> Value:
    """The central interval, from draws of the numbers. Its ends' errors are the binomial spread of their ranks."""
    (node, *rest), options = call.arguments(1, 2, ("draws", "seed"))
    mass = call.number(rest[0], "the probability of an interval", 0, 1) if rest else 0.95
    draws = call.count(options["draws"], "the number of draws", 20) if "draws" in options else _DRAWS
    runtime, random = call.runtime, call.random(options)
    found = values.as_numbers(call.evaluator.value(node), node.span)
    if found.shape or not found.is_constant:
        raise Error(
            f"expected a number, but this is {values.describe(found)}", node.span, "write interval(P(A = a), 0.95)"
        )
    if runtime.is_check:
        raise Deferred
    state, tables = runtime.state, current_tables(runtime.state.declared)
    params = learned_params(state.declared.model, state.declared.learned).values()
    posteriors = [table.posterior for table in tables.values()] + [param.posterior for param in params]
    if all(own is None for own in posteriors) and state.declared.learned.covariance is None:
        raise Error("the model's numbers have no posterior", call.node.span, _HINT)
    results = np.empty(draws)
    for at in range(draws):
        runtime.state = state._replace(declared=state.declared.with_learned(_drawn(state.declared, tables, random)))
        results[at] = values.as_numbers(call.evaluator.value(node), node.span).values[0]
        runtime.progress(f"interval: draw {at + 1:,} of {draws:,}")
    runtime.state = state
    tails = np.array([(1 - mass) / 2, (1 + mass) / 2])
    spread = np.sqrt(tails * (1 - tails) / draws)
    low, ends, high = np.quantile(
        results, np.clip([tails - spread, tails, tails + spread], 0, 1), method="inverted_cdf"
    )
    runtime.rate("estimate", "monte_carlo")
    runtime.std_error = [0.0 if a == b else (b - a) / 2 for a, b in zip(low.tolist(), high.tolist(), strict=True)]
    return list(ends.tolist())
