"""Entries of params that a fit had no data for. An answer rests on them if it changes when they are nudged."""

from __future__ import annotations

from collections.abc import Callable
from itertools import compress
from typing import Any

import numpy as np

from pgmlang.density.perturbing import with_other_entries
from pgmlang.errors import Error, listing
from pgmlang.ir.answer import Answer, leaves_of
from pgmlang.passes.complete import learned_params
from pgmlang.runtime.state import Runtime

_MOST_CHANGE = 2e-4  # about what the nudge makes of a probability, with a 1% chance of passing through an entry


def vetted(answer: Answer, runtime: Runtime, again: Callable[[Runtime], Answer] | None) -> Answer:
    """A query's answer, refused or made approximate if it rests on such entries. A random one is not asked `again`."""
    declared = runtime.state.declared
    if runtime.draw or (other := with_other_entries(declared.model, declared.learned)) is None:
        return answer
    marks = {name: param.placeholders for name, param in learned_params(declared.model, declared.learned).items()}
    unseen = ((param, marks.get(param.name)) for param in declared.model.params)
    names = listing(name for param, mask in unseen if mask is not None for name in compress(param.names(), mask.flat))
    if again and answer.is_exact:
        nudged = again(runtime.with_numbers(other))
        before, after = (np.array(_numbers(one.value), float) for one in (answer, nudged))
        if before.shape != after.shape or not np.allclose(before, after, 0, _MOST_CHANGE, equal_nan=True):
            hint = "fit more data, or give the param a prior"
            raise Error(f"this rests on what the fit had no data for: {names}", None, hint)
        if np.allclose(before, after, 1e-11, 1e-300, equal_nan=True):
            return answer
    note = f"this may rest a little on what the fit had no data for: {names}"
    return answer._replace(quality="approximate", notes=(*answer.notes, note))


def _numbers(plain: Any) -> list[Any]:
    return [hash(leaf) if isinstance(leaf, str) else leaf for leaf in leaves_of(plain)]
