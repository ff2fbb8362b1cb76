"""Certain bounds on log Z: mini-buckets above, and below the best of two structured mean fields."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from pgmlang.engines.approximate import blocks, mean_field
from pgmlang.engines.approximate.driver import Diagnostics, Resources, Unreliable
from pgmlang.engines.approximate.field import LogFactorGraph
from pgmlang.engines.approximate.loops import new_streams
from pgmlang.engines.approximate.minibucket import MiniBuckets
from pgmlang.engines.approximate.structured import over_strong_joins, structured
from pgmlang.ir.arrays import Floats, starts_of

_SAMPLING_WORK = 1e9


def bounds(
    field: LogFactorGraph, resources: Resources, max_cells: int | None = None
) -> tuple[float, float, Diagnostics]:
    buckets = MiniBuckets(field, resources, max_cells)
    lower = buckets.bound if buckets.is_exact else min(_lower(field, resources, buckets), buckets.bound)
    return lower, buckets.bound, {"max_cells": buckets.most_cells}


def _lower(field: LogFactorGraph, resources: Resources, buckets: MiniBuckets) -> float:
    """One mean field has blocks across the strongest couplings. The other starts by fixing a cutset at a good
    sample and summing the rest, which suits a model that its zeros hold rigid."""
    starts, doubt = _promising(field, resources, buckets)
    with suppress(Unreliable):
        starts.append(mean_field.mean_field(field, resources, restarts=1 if field.has_zeros else 3, iterations=200)[1])
    if not starts:
        return -np.inf
    lower_bounds = [mean_field.bound(field, start) for start in starts]
    with suppress(MemoryError):
        labels = blocks.around_cutsets(field, buckets.order, doubt, buckets.most_cells)
        tried = [structured(field, resources, labels, start, iterations=2).bound for start in starts]
        lower_bounds.append(structured(field, resources, labels, starts[int(np.argmax(tried))]).bound)
        lower_bounds.append(over_strong_joins(field, resources, starts[-1], buckets.most_cells).bound)
    return max(lower_bounds)


def _promising(field: LogFactorGraph, resources: Resources, buckets: MiniBuckets) -> tuple[list[Floats], Floats]:
    """The samples that are best by their own weight and by their importance; and each variable's entropy."""
    packs = int(np.clip(min(_SAMPLING_WORK / buckets.price, 2e7 / len(field.cards)) / 32, 1, 256))
    states, importances = buckets.draw(new_streams(resources.random), packs)
    weights, firsts = field.log_weights(states), starts_of(field.cards)[:-1]
    probs = np.bincount((firsts[:, None] + states).ravel(), minlength=field.state_count) / states.shape[1]
    doubt = -np.add.reduceat(probs * np.log(np.where(probs > 0, probs, 1)), firsts)
    best = dict.fromkeys([*np.argsort(-importances)[:2].tolist(), *np.argsort(-weights)[:3].tolist()])
    return [field.point_mass(states[:, at]) for at in best if weights[at] > -np.inf], doubt
