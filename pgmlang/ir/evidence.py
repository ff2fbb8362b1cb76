"""What is known, or imposed, when a question is asked."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from pgmlang.errors import Span
from pgmlang.ir.arrays import NO_INTS, Floats, Ints
from pgmlang.ir.expr import Expr, rename


@dataclass(frozen=True, eq=False)
class Assignment:
    """Evidence on discrete variables. Each variable is in the state at that position: seen so or, by `do`, made so."""

    variables: Ints
    states: Ints
    span: Span | None
    imposed: bool = False


@dataclass(frozen=True, eq=False)
class Measurement:
    """Evidence on real variables. Each real component has that value."""

    variables: Ints
    states: Floats
    span: Span | None
    imposed: bool = False


@dataclass(frozen=True, eq=False)
class Likelihood:
    """Soft evidence. One variable's states are weighted."""

    variables: Ints
    weights: Floats
    span: Span


@dataclass(frozen=True, eq=False)
class Predicate:
    """Evidence that a condition holds. Every lane of `expr`, which mentions just `variables`, is true."""

    variables: Ints
    expr: Expr
    span: Span


Fixing = Assignment | Measurement
Finding = Fixing | Likelihood | Predicate
Evidence = tuple[Finding, ...]


def _joined(findings: Iterable[Finding]) -> Ints:
    return np.concatenate([NO_INTS, *(finding.variables for finding in findings)])


def mentioned(evidence: Evidence) -> Ints:
    return _joined(evidence)


def assigned(evidence: Evidence) -> Ints:
    return _joined(finding for finding in evidence if isinstance(finding, Fixing))


def is_imposed(finding: Finding) -> bool:
    return isinstance(finding, Fixing) and finding.imposed


def _is_observation(finding: Finding) -> bool:
    return not isinstance(finding, Predicate) and not is_imposed(finding)


def without(evidence: Evidence, variables: Ints) -> Evidence:
    """The evidence less all that mentions the variables."""
    if not np.isin(_joined(evidence), variables).any():
        return evidence
    kept: list[Finding] = []
    for finding in evidence:
        others = ~np.isin(finding.variables, variables)
        if others.all():
            kept.append(finding)
        elif isinstance(finding, Fixing) and others.any():
            kept.append(replace(finding, variables=finding.variables[others], states=finding.states[others]))  # type: ignore[arg-type]
    return tuple(kept)


def updated(standing: Evidence, new: Evidence) -> Evidence:
    """Both together. A new observation replaces its variable's old one, and a new `do` its old `do`."""
    if not standing or not new:
        return standing + new
    kept: Evidence = tuple(finding for finding in standing if isinstance(finding, Predicate))
    for is_kind in (is_imposed, _is_observation):
        kept += without(tuple(filter(is_kind, standing)), _joined(filter(is_kind, new)))
    return kept + new


def renamed(evidence: Evidence, new_ids: Callable[[Ints], Ints]) -> Evidence:
    moved = (replace(finding, variables=new_ids(finding.variables)) for finding in evidence)
    return tuple(replace(f, expr=rename(f.expr, new_ids)) if isinstance(f, Predicate) else f for f in moved)
