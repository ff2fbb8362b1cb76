"""`draw`: finds the picture that suits a value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from pgmlang.compiler import values
from pgmlang.compiler.coding import code
from pgmlang.compiler.complete import with_learned
from pgmlang.compiler.values import STEP_SHIFT
from pgmlang.errors import Error
from pgmlang.formats.atomic import write_whole
from pgmlang.interpreter.call import Call
from pgmlang.interpreter.files import target_of
from pgmlang.interpreter.registry import built_in
from pgmlang.interpreter.state import State
from pgmlang.ir import evidence as ev
from pgmlang.ir.arrays import Floats
from pgmlang.ir.data import Data
from pgmlang.ir.model import Kind

Picture = Callable[[str], bytes]  # from an extension
_SHAPE_HINT = "give it a shape that holds each row, as in shape = [28, 28]"


@built_in('draw(value, "file.svg")', is_query=False)
def draw(call: Call) -> None:
    (*given, target), options = call.arguments(1, 2, ("shape",))
    value = call.evaluator.value(given[0]) if given else None
    shape = values.to_python(call.evaluator.constant(options["shape"], "a shape")) if options else None
    if options and not (isinstance(shape, list) and len(shape) == 2 and all(type(n) is int and n > 0 for n in shape)):
        raise Error("a shape is a number of rows and of columns", options["shape"].span, "write shape = [28, 28]")
    path, state = target_of(call, target, (".svg", ".png", ".pdf", ".dot")), call.runtime.state
    plain = value if isinstance(value, Data) or not values.is_plain(value) else values.to_python(value)
    if (picture := picture_of(state, plain, shape) if given else graph_of(state)) is None:
        hint = "draw marginals, a distribution, a fit, edges' probabilities, an array or data"
        raise Error(f"{given[0].span.brief} has no picture", given[0].span, hint)
    content = picture(path.suffix.lower())
    write_whole(path, lambda scratch: scratch.write_bytes(content))


def graph_of(
    state: State, marginals: dict[str, Any] | None = None, shares: dict[str, float] | None = None
) -> Picture | None:
    from pgmlang.pictures import graphs

    variables, marginals = state.declared.model.variables, marginals or {}
    seen = {
        block.name
        for v in np.unique(ev.mentioned(state.evidence) % (1 << STEP_SHIFT)).tolist()
        if (block := variables.block_of(v))
    }
    assignments = [f for f in state.evidence if isinstance(f, ev.Assignment) and len(f.variables) < 1000]
    pairs = ((v, s) for f in assignments for v, s in zip(f.variables.tolist(), f.states.tolist(), strict=True))
    notes = {variables.name(v): f"= {variables.domain(v).keys[s]}" for v, s in pairs if variables.block_of(v)}
    reals = {block.name for block in variables.blocks if block.domain.dims}
    notes |= {
        name: "mean {mean:.4g}, sd {sd:.3g}".format(**own)
        for name, own in marginals.items()
        if name in reals and "sd" in own
    }
    diagram = graphs.Diagram(state.declared.model, seen, notes)
    if (arcs := diagram.arcs() if shares is None else diagram.with_confidence(shares)) is None:
        return None
    return partial(
        graphs.rendered, diagram.dot({name: own for name, own in marginals.items() if name not in reals}, arcs)
    )


def _plotted(plot: Callable[[Any], object]) -> Picture:
    from pgmlang.pictures import plots

    def render(extension: str) -> bytes:
        if extension == ".dot":
            raise Error("only a graph can be written as .dot", None, "use .svg, .png or .pdf")
        return plots.rendered(plot, extension)

    return render


def _is_numbers(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and bool(value)
        and all(type(own) in (int, float) and np.isfinite(own) for own in value.values())
    )


def picture_of(state: State, value: Any, shape: Sequence[int] | None = None) -> Picture | None:
    if not isinstance(value, Data | dict | list):
        return None
    from pgmlang.pictures import plots

    if isinstance(value, Data):
        return _of_data(state, value, shape)
    if isinstance(value, list):
        try:
            array = np.array(value, float)
        except (ValueError, TypeError):
            return None
        if array.ndim == 1 and not shape:
            return _plotted(plots.line(value, "", "")) if len(value) else None
        return _plotted(plots.images(_tiles(array, shape))) if array.size and (shape or array.ndim < 4) else None
    if isinstance(value.get("trace"), list):
        across = "epoch" if "epochs" in value.get("stopped", "") else "iteration"
        return _plotted(plots.line(value["trace"], across, value.get("measure", "objective")))
    shares = value.get("edges", value)
    if isinstance(shares, list):
        return graph_of(state)
    if _is_numbers(shares):
        as_graph = graph_of(state, shares=shares) if all(" -> " in key for key in shares) else None
        return as_graph or _plotted(plots.bars(shares))
    return _of_marginals(state, value, shape)


def _tiles(array: Floats, shape: Sequence[int] | None) -> Floats:
    if shape and array.size != prod(shape) and array.shape[-1] != prod(shape) and list(array.shape[-2:]) != shape:
        raise Error(
            f"{' x '.join(map(str, array.shape))} numbers are not images of {shape[0]} x {shape[1]}", None, _SHAPE_HINT
        )
    return array.reshape(-1, *(shape or array.shape[-2:]))


def _of_marginals(state: State, value: dict[str, Any], shape: Sequence[int] | None) -> Picture | None:
    """Of an array, as an image of each variable's mean, or of the chance of its last state if it has two."""
    from pgmlang.pictures import plots

    blocks = state.declared.draft.blocks
    if not all(isinstance(own, dict) for own in value.values()):
        return None
    for block in (b for b in blocks.values() if b.shape and not b.is_series and not b.domain.dims):
        if (len(block.shape) == 2 or (shape and block.size == prod(shape))) and any(
            name in value for name in block.names()
        ):
            is_pair = len(block.domain) == 2 or np.isnan(block.domain.numbers).any()
            weights = np.arange(len(block.domain)) == len(block.domain) - 1 if is_pair else block.domain.numbers
            means = np.array(
                [weights @ list(value[name].values()) if name in value else np.nan for name in block.names()]
            )
            title = f"P({block.name} = {block.domain.keys[-1]})" if is_pair else f"the mean of {block.name}"
            return _plotted(plots.images(_tiles(means.reshape(block.shape), shape), title))
    if any(name in blocks for name in value):
        return graph_of(state, value)
    flat = {f"{name}: {key}": number for name, own in value.items() for key, number in own.items()}
    return _plotted(plots.bars(flat)) if _is_numbers(flat) else None


def _of_data(state: State, data: Data, shape: Sequence[int] | None) -> Picture | None:
    """Each row of an array as an image; or the first real variable's Gaussians over its values."""
    from pgmlang.pictures import plots

    model = state.declared.model
    coded, blocks = code(model, data), model.variables.blocks
    for block in (b for b in blocks if (coded.source[b.first : b.first + b.size] >= 0).all() and data.rows):
        columns = coded.column_of[block.first : block.first + block.size]
        if not block.domain.dims and (block.size == prod(shape) if shape else len(block.shape) == 2):
            codes = coded.rows.codes[columns].T
            return _plotted(plots.images(np.where(codes < 0, np.nan, codes).reshape(-1, *(shape or block.shape))))
        if block.domain.dims and not shape:
            d = min(block.domain.dims, 2)
            points, names = (
                coded.rows.reals[columns[:d]].T,
                [data.columns[at].name for at in coded.source[block.first :][:d]],
            )
            return _plotted(
                plots.mixture(points[~np.isnan(points).any(axis=1)], names, _gaussians(state, block.first, points))
            )
    if shape:
        raise Error(f"no array of the model has {prod(shape):,} columns in this data", None, _SHAPE_HINT)
    return None


def _gaussians(state: State, child: int, points: Floats) -> list[tuple[str, float, Floats, Floats]]:
    """Their shares are those that best explain the points, so a mixture and a series are drawn alike."""
    variables, shown = state.declared.model.variables, points.shape[1]
    for plate in with_learned(state.declared.model, state.declared.learned):
        if plate.kind is Kind.NORMAL and isinstance(plate.values, np.ndarray) and child in plate.scopes[:, -1]:
            at, d, points = (
                int((plate.scopes[:, -1] == child).argmax()),
                int(variables.dims[child]),
                points[~np.isnan(points).any(axis=1)][:5000],
            )
            rows = plate.values[at % len(plate.values)].reshape(-1, d + d * d)
            means, covs = rows[:, :shown], rows[:, d:].reshape(-1, d, d)[:, :shown, :shown]
            gaps = points[:, None] - means
            logs = -(np.einsum("nki,kij,nkj->nk", gaps, np.linalg.inv(covs), gaps) + np.linalg.slogdet(covs)[1]) / 2
            densities, shares = np.exp(logs - logs.max(axis=1, keepdims=True)), np.full(len(rows), 1 / len(rows))
            for _ in range(100 * bool(len(points))):
                shares = (densities * shares / (densities @ shares)[:, None]).mean(axis=0)
            names = (
                ", ".join(variables.setting(plate.scopes[at, :-1].tolist(), own))
                for own in np.ndindex(plate.shape[:-1])
            )
            return [part for part in zip(names, shares.tolist(), means, covs, strict=True) if part[1] > 1e-3]
    return []
