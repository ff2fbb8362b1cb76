"""What a model's numbers were built on: the fit, and the inexact or fitted answers that its declarations used."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from pgmlang.compiler.complete import learned_params
from pgmlang.compiler.draft import Basis, Draft
from pgmlang.compiler.inquiry import Inquiry
from pgmlang.compiler.layout import has_params
from pgmlang.errors import Span
from pgmlang.interpreter.declared import Declared
from pgmlang.ir.answer import Answer
from pgmlang.ir.model import Plate


def of_params(declared: Declared) -> list[Answer]:
    """Of the params' present values: the fit, or else their starts."""
    draft, fitted = declared.draft, learned_params(declared.model, declared.learned)
    if fitted:
        declared.require_current_fit(of_params=True)
    starts = [draft.bases.get(id(draft.names[name].statement)) for name in draft.params if name not in fitted]
    return [basis.answer for basis in starts if basis] + (_of_fit(draft) if fitted else [])


def of_numbers(declared: Declared, unused: Collection[Span] = ()) -> list[Answer]:
    """Of the present numbers, but for those of the plates at the `unused` places."""
    answers = _of_fit(declared.draft) if declared.is_fitted else []
    for basis in declared.draft.bases.values():
        if any(plate.span not in unused for plate in _plates(declared, basis)):
            answers.append(basis.answer)
    if declared.draft.bases and any(has_params(plate) and plate.span not in unused for plate in declared.model.plates):
        answers += of_params(declared)
    return answers


def of_query(declared: Declared, inquiry: Inquiry) -> list[Answer]:
    """Of the numbers that have a bearing on it."""
    if not declared.draft.bases:
        return of_numbers(declared)
    posterior, plates = inquiry.posterior, inquiry.posterior.base.plates
    plate_of = np.repeat(np.arange(len(plates)), [len(plate.scopes) for plate in plates])
    used = [plates[at] for at in np.unique(plate_of[posterior.base.needed(posterior.targets)]).tolist()]
    return of_numbers(declared, {p.span for p in plates} - {p.span for p in (*used, *posterior.network.normals)})


def of_declarations(declared: Declared) -> list[Answer]:
    """Of all that a new fit takes as given: the written numbers, the priors and the starts."""
    draft = declared.draft
    starts = {id(draft.names[name].statement) for name in draft.params}
    return [
        basis.answer
        for statement, basis in draft.bases.items()
        if statement in starts or _has_prior(draft, statement) or _plates(declared, basis)
    ]


def _of_fit(draft: Draft) -> list[Answer]:
    priors = [basis.answer.without_fit() for statement, basis in draft.bases.items() if _has_prior(draft, statement)]
    return [Answer(None, is_inferred=False, is_fitted=True), *priors]


def _has_prior(draft: Draft, statement: int) -> bool:
    """Whether the statement of that id made one that has not been replaced."""
    turn = draft.bases[statement].turn
    return any(made[0] == "prior" and draft.turn_of(made) == turn for made in draft.made.get(statement, ()))


def _plates(declared: Declared, basis: Basis) -> list[Plate]:
    """Those that its statement made, and that neither a later one nor a fit has replaced."""
    draft, relearned = declared.draft, declared.learned_tables
    return [
        plate
        for at in basis.plates
        if not (plate := draft.plates[at]).kind.has_child
        or any(draft.table_of[child] == at and child not in relearned for child in plate.scopes[:, -1].tolist())
    ]
