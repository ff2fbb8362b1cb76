"""Centres the predictors that have a far offset, such as years, where params are too many to whiten as a whole."""

from __future__ import annotations

from typing import Any

import numpy as np

from pgmlang.density.coordinates import Coordinates
from pgmlang.families.constraints import REAL
from pgmlang.ir.arrays import Floats
from pgmlang.lower.parameters import ParameterLayout

_FAR = 5  # standard deviations


def centring(layout: ParameterLayout, coordinates: Coordinates, theta: Floats) -> Any:
    """A sparse map T of directions in z, which is the identity but for the coefficient of each such predictor.

    With mean m and sd s over a few rows, that one moves by sqrt(m^2 + s^2) / s, and takes m times as much from an
    intercept or from every group's effect. So T keeps the scale of a diagonal preconditioner.
    """
    from scipy.sparse import eye_array

    matrix, place_of = eye_array(coordinates.size, format="lil"), np.full(len(theta), -1)
    groups = np.full(len(theta), -1)  # by entry: its param's number
    for number, (param, at) in enumerate(zip(coordinates.params, coordinates.places, strict=True)):
        if param.constraint is REAL:
            place_of[param.entries], groups[param.entries] = np.arange(at.start, at.stop), number
    for term in layout.terms:
        run = term.probe(theta, layout.probes).run
        for output in (name for name in run.tape.outputs if name.startswith("coordinate")):
            columns = []  # the places that move together, and the output's derivative by them in each row
            for entries, slopes in run.row_gradients(output, np.ones(run[output].shape)):
                for among, row in zip(entries, slopes, strict=True):
                    if groups[among[0]] >= 0 and row.any():
                        is_one = len(among) == 1
                        columns.append((place_of[among if is_one else groups == groups[among[0]]], row))
            constants = [(places, row[0]) for places, row in columns if np.ptp(row) == 0]
            for places, row in columns if constants else ():
                if len(places) == 1 and abs(mean := row.mean()) > _FAR * (sd := row.std()) and np.ptp(row):
                    gain, (intercepts, slope) = np.hypot(mean, sd) / sd, constants[0]
                    matrix[places[0], places[0]], matrix[intercepts, places[0]] = gain, -gain * mean / slope
    return matrix.tocsr()
