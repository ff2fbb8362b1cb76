"""The cells that are expressions of params, and which params have a closed-form update.

The form is found by probing the expression at random points, so it does not matter how it was spelt.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from pgmlang.families.dirichlet import Simplices
from pgmlang.ir.arrays import Bools, Floats, Ints
from pgmlang.ir.derivative import Slopes, differentiate, theta_cells
from pgmlang.ir.expr import Expr
from pgmlang.ir.model import Param
from pgmlang.lower.problem import FitError, Problem, Role

_NEUTRAL = {"real": 0.0, "positive": 1.0, "unit": 0.5}
_SCALES = (1.0, 1e-2, 1e-4, 1e-7, 1e-10)


def neutral(param: Param) -> Floats:
    return np.full(param.shape, _NEUTRAL.get(param.kind) if param.kind != "simplex" else 1 / param.shape[-1])


def require_smooth(expr: Expr | None, params: Iterable[Param], is_used: Bools) -> None:
    is_named = np.isin(np.arange(len(is_used)), theta_cells(expr) if expr else [])
    for param in params:
        if is_named[param.cells].any() and not is_used[param.cells].any():
            hint = "make it a const; for a threshold, `select` can try its values"
            raise FitError(f"{param.name} cannot be learned: no probability changes smoothly with it", hint)


class Formulas:
    def __init__(self, problem: Problem) -> None:
        assert problem.formula is not None
        self.problem, self.expr, self.cells = problem, problem.formula, problem.formula_cells
        self.size = max(param.cells.stop for param in problem.params)
        self.tables = [table for table in problem.tables if table.role is Role.FORMULA]
        random = np.random.default_rng(0)
        # A large predictor saturates a logistic table, whose slopes then vanish: so probe where few cells do.
        self.scale: float = max(_SCALES, key=self._roomy_cells)
        self._points = [self.random_theta(random) for _ in range(3)]
        self._probes = [self.slopes(theta) for theta in self._points]
        mentioned = self._probes[0][1].cells
        self.is_used: Bools = np.zeros(self.size, bool)
        self.is_used[mentioned[np.any([slopes.amounts != 0 for _, slopes in self._probes], axis=0)]] = True
        self.params = [param for param in problem.params if self.is_used[param.cells].any()]
        require_smooth(self.expr, problem.params, self.is_used)

    def _roomy_cells(self, scale: float) -> int:
        values = differentiate(self.expr, self.random_theta(np.random.default_rng(0), scale))[0]
        return int((values[~self.is_gaussian] > 1e-6).sum())

    def lanes_of(self, params: list[Param]) -> Ints:
        """The places in `cells` that the params move."""
        lanes, cells, amounts = self._probes[0][1]
        return lanes[np.flatnonzero(self.is_of(params)[cells] & (amounts != 0))]

    def nudged(self, theta: Floats, attempt: int) -> Floats:
        """Off the edges and flat points from which no step could move a param."""
        theta, (_, cells, amounts) = theta.copy(), self.slopes(theta)[1]
        is_flat = self.is_used & (np.bincount(cells, np.abs(amounts), self.size) == 0)
        nudges = 0.3 * self.scale * np.random.default_rng(attempt).normal(size=self.size)
        for param in self.params:
            own = theta[param.cells].reshape(-1, param.shape[-1] if param.kind == "simplex" else 1)
            if param.kind == "real":
                own += (is_flat * nudges)[param.cells, None]
            elif param.kind != "positive":
                is_edge = ((own == 0) | (own == 1)).any(axis=1, keepdims=True)
                own += 1e-3 * is_edge * (1 / max(own.shape[1], 2) - own) * (own.shape[1] > 1 or param.kind == "unit")
        return theta

    def random_theta(self, random: np.random.Generator, scale: float | None = None) -> Floats:
        theta: Floats = random.uniform(0.1, 0.9, self.size)
        for param in self.problem.params:
            if param.kind == "simplex":
                rows = theta[param.cells].reshape(-1, param.shape[-1])
                rows /= rows.sum(axis=1, keepdims=True)
            elif param.kind != "unit":
                theta[param.cells] *= scale or self.scale
        return theta

    def slopes(self, theta: Floats) -> tuple[Floats, Slopes]:
        """The values at `cells`, and one slope for each pair of such a place and a param cell, in a fixed order."""
        values, (lanes, cells, amounts) = differentiate(self.expr, theta)
        pairs, inverse = np.unique(lanes * self.size + cells, return_inverse=True)
        return values, Slopes(
            pairs // self.size, pairs % self.size, np.bincount(inverse, amounts, len(pairs)).astype(float)
        )

    def filled(self, cells: Floats, theta: Floats) -> Floats:
        cells = cells.copy()
        cells[self.cells] = differentiate(self.expr, theta)[0]
        for table in self.tables:
            own = table.of(cells)
            if not table.columns:
                own[(own < 0) & (own > -1e-15)] = 0
        return cells

    def require_normalised(self) -> None:
        """Rows must sum to 1 for all values of the params, and not only at their starts."""
        for values, _ in self._probes:
            cells = self.problem.cells.copy()
            cells[self.cells] = values
            for table in self.tables:
                if not table.columns and (np.abs(table.of(cells).sum(axis=1) - 1) > 1e-3).any():
                    hint = "make the param a `simplex`, take a softmax, or write one cell as 1 less the others"
                    raise FitError("sums to 1 only for some values of its params", hint, cell=table.offset)

    @cached_property
    def dimension(self) -> int:
        """Entries in use, less one for each simplex."""
        simplices = (self.is_used[p.cells].reshape(-1, p.shape[-1]) for p in self.params if p.kind == "simplex")
        return int(self.is_used.sum() - sum(rows.all(axis=1).sum() for rows in simplices))

    def is_of(self, params: list[Param]) -> Bools:
        marks = np.zeros(self.size, bool)
        for param in params:
            marks[param.cells] = True
        return marks

    @cached_property
    def is_gaussian(self) -> Bools:
        """For each place in `cells`."""
        marks = np.zeros(len(self.problem.cells), bool)
        for table in self.tables:
            marks[table.cells] = bool(table.columns)
        return marks[self.cells]

    @cached_property
    def powers(self) -> Powers:
        """The params p that enter each cell by a factor p^a (1 - p)^b: d log cell / dp = a / p - b / (1 - p)."""
        lanes, cells, _ = self._probes[0][1]
        with np.errstate(all="ignore"):
            # Times p (1 - p), that is a - (a + b) p: a line through two probes, which the third must be on.
            p0, p1, p2 = (theta[cells] for theta in self._points)
            y0, y1, y2 = (
                np.where(slopes.amounts == 0, 0, slopes.amounts / values[lanes]) * p * (1 - p)
                for (values, slopes), p in zip(self._probes, (p0, p1, p2), strict=True)
            )
            total = (y0 - y1) / (p1 - p0)
            a, b = np.round(y0 + total * p0, 6), np.round(total - y0 - total * p0, 6)
            fits = (np.abs(a - (a + b) * p2 - y2) < 1e-9) & (a >= 0) & (b >= 0) & ~self.is_gaussian[lanes]
        closed = []
        for param in self.params:
            own = (cells >= param.first) & (cells < param.cells.stop)
            if fits[own].all() and (param.kind == "unit" or (param.kind == "simplex" and not b[own].any())):
                closed.append(param)
        kept = self.is_of(closed)[cells]
        return Powers(self.problem, closed, self.cells[lanes[kept]], cells[kept], a[kept], b[kept])

    @cached_property
    def numerical(self) -> list[Param]:
        closed = {param.name for param in self.powers.params}
        return [param for param in self.params if param.name not in closed]

    @cached_property
    def is_linear_gaussian(self) -> bool:
        """Whether the numerical params have normal priors, and only add multiples of themselves to means."""
        priors, (lanes, cells, amounts) = self.problem.priors, self._probes[0][1]
        is_mean = np.zeros(len(self.problem.cells), bool)
        for table in self.tables:
            is_mean[table.cells].reshape(table.rows, -1)[:, : len(table.columns)] = True
        own = self.is_of(self.numerical)[cells]
        return bool(
            all(p.kind == "real" and p.name in priors for p in self.numerical)
            and all(np.allclose(slopes.amounts[own], amounts[own], rtol=1e-9, atol=0) for _, slopes in self._probes)
            and is_mean[self.cells[lanes[own & (amounts != 0)]]].all()
        )


class Powers:
    """Params whose update is a Dirichlet's. Each is laid out as rows: a simplex's own, or (p, 1 - p) for a unit."""

    def __init__(self, problem: Problem, params: list[Param], cells: Ints, entries: Ints, a: Floats, b: Floats) -> None:
        self.params = params
        slot_of, widths = np.zeros(max((param.cells.stop for param in params), default=0), np.int64), []
        priors: list[Floats] = []
        self._slices: list[tuple[slice, int, tuple[int, ...]]] = []
        for param in params:
            first, size, step = sum(map(len, priors)), param.cells.stop - param.first, 1 + (param.kind == "unit")
            width = param.shape[-1] if step == 1 else 2
            slot_of[param.cells] = first + step * np.arange(size)
            prior = problem.priors.get(param.name)
            shape = (*param.shape, 2) if step == 2 else param.shape
            priors.append(np.broadcast_to(1.0 if prior is None else prior.numbers, shape).ravel())
            widths += [width] * (size * step // width)
            self._slices.append((slice(first, first + size * step), step, shape))
        self.simplices = Simplices(np.array(widths, np.int64), np.concatenate([np.zeros(0), *priors]))
        powers = np.concatenate([a, b])
        self.cells, self.powers = np.tile(cells, 2)[powers > 0], powers[powers > 0]
        self.slots = np.concatenate([slot_of[entries], slot_of[entries] + 1])[powers > 0]

    def counts(self, cell_counts: Floats) -> Floats:
        return np.bincount(self.slots, cell_counts[self.cells] * self.powers, len(self.simplices.prior)).astype(float)

    def store(self, chances: Floats, theta: Floats) -> None:
        for param, (own, step, _) in zip(self.params, self._slices, strict=True):
            theta[param.cells] = chances[own][::step]

    def by_name(self, slots: Floats) -> dict[int | str, Floats]:
        return {
            param.name: slots[own].reshape(shape)
            for param, (own, _, shape) in zip(self.params, self._slices, strict=True)
        }
