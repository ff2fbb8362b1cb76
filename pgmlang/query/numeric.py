"""Real variables in a query. They are Gaussian leaves, so each becomes a discrete factor or child of its parents.

A measured one is an energy. One that is compared with numbers has a state for each interval between them. One
whose polynomial is averaged has a state for each point of a quadrature that is exact for it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from pgmlang.errors import Error, Span
from pgmlang.ir import evidence as ev
from pgmlang.ir import expr as ex
from pgmlang.ir.arrays import Floats, Ints, equal_rows
from pgmlang.ir.model import Kind, Plate, Variables
from pgmlang.lower.conditioning import no_values
from pgmlang.lower.network import Network

Family = tuple[Ints, Floats, Floats]  # (n, parents + 1) scopes, (n, k, d) means and (n or 1, k, d, d) covariances
_ORDERS = ("<", "<=", ">", ">=")
_HERMITE_POINTS = 8


class Measured:
    """The network's Gaussians, given the components that have been measured or set."""

    def __init__(self, network: Network, evidence: ev.Evidence) -> None:
        self.network = network
        self.known = np.full(len(network.variables.cards), np.nan)
        self.is_imposed = np.zeros(len(self.known), bool)
        for finding in evidence:
            if isinstance(finding, ev.Measurement):
                if (np.abs(self.known[finding.variables] - finding.states) > 0).any():
                    raise Error(
                        "the evidence is impossible: it gives a real variable two values", finding.span, "keep one"
                    )
                self.known[finding.variables] = finding.states
                self.is_imposed[finding.variables] |= finding.imposed

    def _groups(self, wanted: Ints) -> Iterator[tuple[Plate, Ints, Floats, Floats, Floats]]:
        """Members that share a plate and a pattern of measured components: scopes, values, means and covariances."""
        for plate in self.network.normals if len(wanted) else ():
            members, d = np.flatnonzero(np.isin(plate.scopes[:, -1], wanted)), int(np.sqrt(plate.shape[-1]))
            values = self.known[plate.scopes[members, -1:] + np.arange(d)]
            for at in equal_rows(np.isnan(values)):
                if not isinstance(plate.values, np.ndarray):
                    raise no_values(self.network.variables, plate, int(members[at[0]]))
                cells = (plate.values if len(plate.values) == 1 else plate.values[members[at]]).reshape(
                    -1, plate.values[0].size // (d + d * d), d + d * d
                )
                yield (
                    plate,
                    plate.scopes[members[at]],
                    values[at],
                    cells[..., :d],
                    cells[..., d:].reshape(*cells.shape[:2], d, d),
                )

    def energies(self) -> Iterator[Plate]:
        """Minus the log density of what was measured, over the parents."""
        seen = np.flatnonzero(~np.isnan(self.known) & ~self.is_imposed)
        for plate, scopes, values, mean, cov in self._groups(self.network.variables.heads(seen)):
            shown = np.flatnonzero(~np.isnan(values[0]))
            root = np.linalg.cholesky(cov[..., shown[:, None], shown])
            z = np.linalg.solve(root, (values[:, None, shown] - mean[..., shown])[..., None])[..., 0]
            with np.errstate(over="ignore"):
                energy = ((z * z + np.log(2 * np.pi)) / 2 + np.log(np.diagonal(root, axis1=-2, axis2=-1))).sum(axis=-1)
            shape = plate.shape[:-1]
            yield Plate(Kind.ENERGY, scopes[:, :-1], shape, np.minimum(energy, 1e290).reshape(-1, *shape), plate.span)

    def families(self, wanted: Ints) -> list[Family]:
        """Given measured components o: mean = m + C_.o C_oo^-1 (x_o - m_o), and cov = C - C_.o C_oo^-1 C_o."""
        found = []
        for _, scopes, values, mean, cov in self._groups(wanted):
            shown = np.flatnonzero(~np.isnan(values[0]))
            if len(shown) < values.shape[1] and self.is_imposed[scopes[:, -1:] + shown].any():
                raise Error("`do` must set the whole of a vector", None, "give every component")
            gain = np.linalg.solve(cov[..., shown[:, None], shown], cov[..., shown, :]).swapaxes(-1, -2)
            mean = mean + (gain @ (values[:, None, shown] - mean[..., shown])[..., None])[..., 0]
            cov = cov - gain @ cov[..., shown, :]
            mean[..., shown], cov[..., shown, :], cov[..., shown] = values[:, None, shown], 0, 0
            found.append((scopes, mean, cov))
        return found

    def summaries(self, families: list[Family], beliefs: Floats) -> dict[str, Any]:
        """Each variable's mean and spread, from the beliefs over its parents, end to end."""
        found, first, variables = {}, 0, self.network.variables
        for scopes, mean, cov in families:
            chances = beliefs[first : (first := first + mean[..., 0].size)].reshape(*mean.shape[:2], 1)
            centre = (chances * mean).sum(axis=1)
            gap = mean - centre[:, None]
            spread = (chances[..., None] * (cov + gap[..., None] * gap[..., None, :])).sum(axis=1)
            is_vector = variables.domain(int(scopes[0, -1])).is_vector
            for child, own_mean, own in zip(scopes[:, -1].tolist(), centre.tolist(), spread.tolist(), strict=True):
                summary = {"mean": own_mean, "cov": own} if is_vector else {"mean": own_mean[0], "sd": own[0][0] ** 0.5}
                found[variables.name(child)] = summary
        return found

    def draw(self, families: list[Family], states: Ints, random: np.random.Generator) -> Floats:
        """(variables, rows): real components drawn given the discrete states."""
        drawn = np.zeros(states.shape)
        for scopes, mean, cov in families:
            setting, members = np.zeros((len(scopes), states.shape[1]), np.int64), np.arange(len(scopes))[:, None]
            for parents in scopes[:, :-1].T:
                setting = setting * self.network.variables.cards[parents, None] + states[parents]
            noise = random.normal(size=(*setting.shape, mean.shape[-1], 1))
            values = mean[members, setting] + (_root(cov)[members % len(cov), setting] @ noise)[..., 0]
            drawn[scopes[:, -1:] + np.arange(mean.shape[-1])] = values.swapaxes(1, 2)
        return drawn


def _root(cov: Floats) -> Floats:
    """R with R R' = cov, where measured components have no variance."""
    is_fixed = np.diagonal(cov, axis1=-2, axis2=-1) <= 0
    return np.linalg.cholesky(cov + is_fixed[..., None] * np.eye(cov.shape[-1])) * ~is_fixed[..., None]


def discretised(
    network: Network, evidence: ev.Evidence, event: ev.Evidence = (), averaged: tuple[ex.Expr, Span] | None = None
) -> tuple[Network, ev.Evidence, ev.Evidence, ex.Expr | None, Measured]:
    """The same question about a network with no real variables."""
    measured = Measured(network, evidence if network.normals else ())
    if not network.normals:
        return network, evidence, event, averaged and averaged[0], measured
    for finding in event:
        if isinstance(finding, ev.Measurement):
            hint = "ask about a range, as in P(x > 1); logZ(x = 1) is the log of the density"
            raise Error("a real variable has no probability of one value", finding.span, hint)
    standins = _StandIns(measured)
    evidence = tuple(finding for finding in evidence if not isinstance(finding, ev.Measurement))
    for finding in (*evidence, *event):
        if isinstance(finding, ev.Constraint):
            standins.survey(finding.expr, finding.span, may_average=False)
    if averaged:
        standins.survey(*averaged, may_average=True)

    def rewritten(findings: ev.Evidence) -> ev.Evidence:
        exprs = [standins.rewrite(f.expr) if isinstance(f, ev.Constraint) else None for f in findings]
        return tuple(
            ev.Constraint(ex.variables_in(e), e, f.span) if e and f.span else f
            for f, e in zip(findings, exprs, strict=True)
        )

    plates, cards = standins.tables()
    network = replace(
        network,
        variables=Variables(network.variables.blocks, cards),
        plates=[*network.plates, *measured.energies(), *plates],
    )
    return network, rewritten(evidence), rewritten(event), averaged and standins.rewrite(averaged[0]), measured


class _StandIns:
    def __init__(self, measured: Measured) -> None:
        self.measured, self.variables = measured, measured.network.variables
        self.is_open = (self.variables.dims != 0) & np.isnan(measured.known)
        self.cuts: dict[int, set[float]] = {}  # by component
        self.degrees: dict[int, int] = {}  # by component
        self._compared: dict[int, ex.Expr] = {}  # a number in the component's interval
        self._averaged: dict[int, ex.Expr] = {}  # the component's value at its quadrature point

    def _sides(self, expr: ex.Expr) -> tuple[ex.Expr, Floats] | None:
        """If it compares plain variables with numbers, those two."""
        if isinstance(expr, ex.Apply) and expr.op in _ORDERS:
            for one, other in (expr.args, expr.args[::-1]):
                if isinstance(one, ex.Var) and isinstance(other, ex.Const):
                    return one, other.values
        return None

    def survey(self, expr: ex.Expr, span: Span, may_average: bool) -> None:
        found: set[int] = set()
        degree = self._degree(expr, found)
        if found and (not may_average or degree >= 2 * _HERMITE_POINTS):
            hint = "compare it with a number, as in x > 1, or `expect` a polynomial of it; `sample` can do the rest"
            raise Error(f"{self.variables.name(min(found))} is real, and this use of it is not supported", span, hint)
        self.degrees |= dict.fromkeys(found, int(degree) if found else 0)

    def _degree(self, expr: ex.Expr, found: set[int]) -> float:
        """Its degree as a polynomial in the open reals, which are added to `found`. Comparisons add to `cuts`."""
        if (sides := self._sides(expr)) and isinstance(sides[0], ex.Var):
            for component, cut in zip(sides[0].ids.tolist(), sides[1].tolist(), strict=True):
                if self.is_open[component]:
                    self.cuts.setdefault(component, set()).update([cut] if np.isfinite(cut) else [])
            return 0
        if isinstance(expr, ex.Var):
            found.update(open_ids := expr.ids[self.is_open[expr.ids]].tolist())
            return min(len(open_ids), 1)
        degrees = [self._degree(operand, found) for operand in ex.operands(expr)]
        match expr:
            case _ if not any(degrees):
                return 0
            case ex.Apply("+" | "-" | "negate") | ex.Reduce("+") | ex.Merge():
                return max(degrees)
            case ex.Apply("*"):
                return sum(degrees)
            case ex.Apply("/") if not degrees[1]:
                return degrees[0]
            case ex.Apply("if") if not degrees[0]:
                return max(degrees)
            case ex.Apply("^", (_, ex.Const(powers))) if ((powers >= 0) & (powers % 1 == 0)).all():
                return degrees[0] * float(powers.max())
        return np.inf

    def tables(self) -> tuple[list[Plate], Ints]:
        """A table for each stand-in, which takes the id of its variable's first component."""
        cards, plates = self.variables.cards.copy(), []
        components = np.array(sorted({*self.cuts, *self.degrees}), np.int64)
        for scopes, means, covs in self.measured.families(self.variables.heads(components)):
            for scope, mean, cov in zip(
                scopes, means, np.broadcast_to(covs, (len(scopes), *covs.shape[1:])), strict=True
            ):
                head, shape = int(scope[-1]), cards[scope[:-1]].tolist()
                logs, points = self._states(head, mean, cov)
                cards[head] = logs.shape[1]
                index: ex.Expr = ex.constant(0, 1)
                for variable in scope.tolist():
                    index = ex.apply(
                        "+", ex.apply("*", index, ex.constant(cards[variable], 1)), ex.Var(np.array([variable]))
                    )
                self._averaged |= {head + i: ex.lookup(points[..., i].ravel(), index) for i in range(mean.shape[1])}
                block = self.variables.block_of(head)
                assert block is not None
                is_far = (logs[logs > -np.inf] < -600).any()  # too small for a probability, but not for an energy
                kind, cells = (Kind.ENERGY, -logs) if is_far else (Kind.TABLE, np.exp(logs))
                plates.append(
                    Plate(kind, scope[None], (*shape, logs.shape[1]), cells.reshape(1, *shape, -1), block.span)
                )
        return plates, cards

    def _states(self, head: int, mean: Floats, cov: Floats) -> tuple[Floats, Floats]:
        """(k, m) log probabilities, and the (k, m, d) values at them."""
        k, d = mean.shape
        cut = [i for i in range(d) if head + i in self.cuts]
        degree = max(self.degrees.get(head + i, 0) for i in range(d))
        if len(cut) > 1 or degree > (1 if cut else 3 if d > 1 else np.inf):
            hint = "compare one component of a vector, or average a low polynomial; `sample` can do the rest"
            raise Error(f"this use of {self.variables.name(head)} is not supported", None, hint)
        if cut:
            edges = np.array(sorted(self.cuts[head + cut[0]]))
            inside = np.r_[-np.finfo(float).max, edges[:-1] / 2 + edges[1:] / 2, np.finfo(float).max]
            self._compared[head + cut[0]] = ex.lookup(inside, ex.Var(np.array([head])))
            sd = np.sqrt(cov[:, cut[0], cut[0], None])
            logs, shifts = _intervals((np.r_[-np.inf, edges, np.inf] - mean[:, cut]) / sd)
            return logs, mean[:, None] + shifts[..., None] * (cov[:, cut[0]] / sd)[:, None]
        if d == 1:
            nodes, weights = np.polynomial.hermite_e.hermegauss(degree // 2 + 1)
            nodes, weights = nodes[:, None], weights / weights.sum()
        else:
            nodes, weights = np.sqrt(d) * np.concatenate([np.eye(d), -np.eye(d)]), np.full(2 * d, 1 / (2 * d))
        return np.tile(np.log(weights), (k, 1)), mean[:, None] + nodes @ _root(cov).swapaxes(1, 2)

    def rewrite(self, expr: ex.Expr, standins: dict[int, ex.Expr] | None = None) -> ex.Expr:
        if isinstance(expr, ex.Var):
            known, standins = self.measured.known, self._averaged if standins is None else standins
            kinds = np.where(self.is_open[expr.ids], expr.ids, np.isnan(known[expr.ids]) - 2)
            places, parts = list(equal_rows(kinds)), []
            for at in places:
                ids = expr.ids[at]
                own = ex.Const(known[ids]) if kinds[at[0]] == -2 else ex.Var(ids)
                parts.append(ex.take(standins[ids[0]], np.zeros(len(at), np.int64)) if kinds[at[0]] >= 0 else own)
            return ex.merge(parts, places) if parts else expr
        inner = self._compared if self._sides(expr) else None
        return ex.rebuilt(expr, [self.rewrite(operand, inner) for operand in ex.operands(expr)])


def _intervals(edges: Floats) -> tuple[Floats, Floats]:
    """Between each pair of edges, a standard Gaussian's log probability and its mean; right far into either tail."""
    from scipy.special import log_ndtr

    low, high = edges[:, :-1], edges[:, 1:]
    near, far = log_ndtr(np.where(low > 0, -low, high)), log_ndtr(np.where(low > 0, -high, low))
    with np.errstate(all="ignore"):
        logs = np.where(near > -np.inf, near + np.log(-np.expm1(far - near)), near)
        rise = (np.exp(-low * low / 2 - logs) - np.exp(-high * high / 2 - logs)) / np.sqrt(2 * np.pi)
    return logs, np.where(logs > -np.inf, rise, 0)
