"""A model's log weights as a function of a point: unconstrained numbers for its params, then its free cells."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pgmlang.ir.arrays import NO_INTS, Bools, Floats, Ints, starts_of
from pgmlang.ir.derivative import differentiate
from pgmlang.ir.expr import Expr
from pgmlang.ir.model import Param, Prior

Pull = Callable[[Floats], Floats]  # takes a gradient back through a map


class Free(NamedTuple):
    """Cells from `offset`, whose logs start at `start`. A table has rows of `width`, and perhaps prior counts."""

    offset: int
    start: Floats
    width: int = 0
    prior: Floats | None = None


def _log_softmax(logits: Floats, width: int) -> Floats:
    rows = logits.reshape(-1, width)
    return np.array(rows - np.logaddexp.reduce(rows, axis=1, keepdims=True)).ravel()


def _through_softmax(gradient: Floats, logs: Floats, width: int) -> Floats:
    """From one by the logs of chances to one by their logits."""
    return np.array(gradient - np.exp(logs) * np.repeat(gradient.reshape(-1, width).sum(axis=1), width))


class Surface:
    """`formula` gives the cells at `places`: as energies where `is_energy`, and else as weights.

    With a `transform`, the logs are mapped on to a machine's coefficients.
    """

    def __init__(
        self,
        fixed: Floats,
        formula: tuple[Expr, Ints, Bools] | None,
        free: Sequence[Free],
        params: Sequence[Param],
        priors: Mapping[str, Prior],
        transform: Any = None,
    ) -> None:
        self.fixed, self.formula, self.free, self.transform = fixed, formula, free, transform
        self.theta_size = max((param.cells.stop for param in params), default=0)
        bounds = (self.theta_size + starts_of(np.array([len(own.start) for own in free], np.int64))).tolist()
        self.size, self.free_places = bounds[-1], [slice(*bounds[at : at + 2]) for at in range(len(free))]
        self._all_params, self.is_used = params, np.zeros(self.theta_size, bool)
        self._probes = []
        for seed, scale in ((0, 1), (1, 1e-4)) if formula else ():
            point = scale * np.random.default_rng(seed).uniform(0.1, 0.9, self.size)
            self._probes.append(found := (point, *differentiate(formula[0], self.theta(point))))  # type: ignore[index]
            self.is_used[found[2].cells[found[2].amounts != 0]] = True
        self.params = [param for param in params if self.is_used[param.cells].any()]
        self.priors = [(param, priors[param.name]) for param in self.params if param.name in priors]

    def theta(self, point: Floats) -> Floats:
        theta = point[: self.theta_size].copy()
        for param in self._all_params:
            own = np.clip(theta[param.cells], -700, 700)
            if param.kind != "real":
                logs = _log_softmax(own, param.shape[-1]) if param.kind == "simplex" else own
                theta[param.cells] = np.exp(-np.logaddexp(0, -own) if param.kind == "unit" else logs)
        return theta

    def point(self, theta: Floats) -> Floats:
        """With the free cells at their starts."""
        point = np.concatenate([theta, *(own.start for own in self.free)])
        for param in self._all_params:
            if param.kind != "real":
                own = np.maximum(theta[param.cells], 1e-300 if param.kind == "positive" else 1e-6)
                point[param.cells] = np.log(own / np.maximum(1 - own, 1e-6) if param.kind == "unit" else own)
        return point

    def _to_point(self, gradient: Floats, theta: Floats) -> Floats:
        gradient = np.concatenate([gradient, np.zeros(self.size - self.theta_size)])
        for param in self.params:
            own = theta[param.cells]
            if param.kind != "real":
                gradient[param.cells] *= own * (1 - own) if param.kind == "unit" else own
            if param.kind == "simplex":
                gradient[param.cells] = _through_softmax(gradient[param.cells], np.log(own + 1e-320), param.shape[-1])
        return gradient

    @cached_property
    def is_curved(self) -> bool:
        """Whether a slope by the params depends on their values, so that there may be saddles and several peaks."""
        return bool(self._probes) and not np.array_equal(self._probes[0][2].amounts, self._probes[1][2].amounts)

    @cached_property
    def linear(self) -> tuple[Floats, Any] | None:
        """(base, matrix), if the logs are base + matrix @ point."""
        from scipy.sparse import coo_array

        if any(own.width for own in self.free) or any(param.kind != "real" for param in self.params):
            return None
        rows = np.concatenate([NO_INTS, *(own.offset + np.arange(len(own.start)) for own in self.free)])
        base, columns, amounts = self.fixed.copy(), np.arange(self.theta_size, self.size), np.ones(len(rows))
        if self.formula:
            (_, places, is_energy), (point, values, slopes) = self.formula, self._probes[0]
            if not is_energy.all() or self.is_curved or not np.isfinite(values).all():
                return None
            base[places] = -differentiate(self.formula[0], np.zeros(self.theta_size))[0]
            lanes, cells, slope = (part[slopes.amounts != 0] for part in slopes)
            rows, columns, amounts = (
                np.append(rows, places[lanes]),
                np.append(columns, cells),
                np.append(amounts, -slope),
            )
        matrix = coo_array((amounts, (rows, columns)), (len(base), self.size)).tocsr()
        if self.formula and not np.allclose((base + matrix @ point)[places], -values):
            return None
        return (base, matrix) if self.transform is None else (self.transform @ base, self.transform @ matrix)

    def by_theta(self, theta: Floats) -> tuple[Floats, Pull]:
        """The logs before any transform, with the free cells left at 0. They are NaN where a formula is no weight."""
        logs = self.fixed.copy()
        if self.formula is None:
            return logs, lambda _: np.zeros(self.theta_size)
        expr, places, is_energy = self.formula
        values, (lanes, cells, amounts) = differentiate(expr, theta)
        with np.errstate(all="ignore"):
            logs[places] = np.where(is_energy, -values, np.log(values))
            slopes = np.nan_to_num(np.where(is_energy, -1, 1 / values)[lanes] * amounts, posinf=0, neginf=0)
        return logs, lambda gradient: np.bincount(cells, gradient[places][lanes] * slopes, self.theta_size).astype(
            float
        )

    def logs(self, point: Floats) -> tuple[Floats, Pull]:
        if self.linear:
            base, matrix = self.linear
            return base + matrix @ point, lambda gradient: gradient @ matrix
        logs, to_theta = self.by_theta(theta := self.theta(point))
        cells = [slice(own.offset, own.offset + len(own.start)) for own in self.free]
        for own, at, source in zip(self.free, cells, self.free_places, strict=True):
            logs[at] = _log_softmax(point[source], own.width) if own.width else point[source]

        def pull(gradient: Floats) -> Floats:
            gradient = gradient if self.transform is None else gradient @ self.transform
            found = self._to_point(to_theta(gradient), theta)
            for own, at, source in zip(self.free, cells, self.free_places, strict=True):
                found[source] = _through_softmax(gradient[at], logs[at], own.width) if own.width else gradient[at]
            return found

        return logs if self.transform is None else self.transform @ logs, pull

    def log_prior(self, point: Floats) -> tuple[float, Floats]:
        """Less its constant; and its gradient."""
        theta, total, slopes = self.theta(point), 0.0, np.zeros(self.theta_size)
        for param, prior in self.priors:
            own, numbers = theta[param.cells].reshape(param.shape), prior.numbers
            if prior.name == "normal":
                gap = (own - numbers[..., 0]) / numbers[..., 1]
                total, slopes[param.cells] = total - (gap * gap).sum() / 2, np.ravel(-gap / numbers[..., 1])
                continue
            chances = np.maximum(np.stack([own, 1 - own], axis=-1) if param.kind == "unit" else own, 1e-300)
            total, ratios = total + ((numbers - 1) * np.log(chances)).sum(), (numbers - 1) / chances
            slopes[param.cells] = np.ravel(ratios @ [1, -1] if param.kind == "unit" else ratios)
        gradient = self._to_point(slopes, theta)
        for table, at in zip(self.free, self.free_places, strict=True):
            if table.prior is not None:
                logs = _log_softmax(point[at], table.width)
                total, gradient[at] = (
                    total + float((table.prior - 1) @ logs),
                    _through_softmax(table.prior - 1, logs, table.width),
                )
        return float(total), gradient
