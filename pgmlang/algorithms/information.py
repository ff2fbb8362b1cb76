"""An information matrix I, held as a root R with I = R'R.

A root keeps the digits that a predictor with a far offset would cost I itself. One with a single axis stands for a
diagonal matrix, where the params are too many for a full one.
"""

from collections.abc import Sequence

import numpy as np

from pgmlang.ir.arrays import Floats, Ints

MOST_DENSE = 300  # params
RANK_TOLERANCE = 1e-12  # of the largest singular value, once the columns are on one scale
_LEAST_PIVOT = 1e-3  # at which the normal equations still leave ten digits


def root_of(design: Floats) -> Floats:
    """R with R'R = A'A and at most p rows, for an (n, p) design A."""
    if len(design) <= design.shape[1]:
        return design
    gram = design.T @ design
    norms = np.sqrt(np.diag(gram))
    used = np.flatnonzero(norms)
    root = np.zeros((len(used), len(gram)))
    if not np.isfinite(norms).all():
        return root[:0]
    try:
        factor = np.linalg.cholesky(gram[np.ix_(used, used)] / norms[used] / norms[used, None])
        if not np.diag(factor).min(initial=1) > _LEAST_PIVOT:
            raise np.linalg.LinAlgError
        root[:, used] = factor.T * norms[used]
    except np.linalg.LinAlgError:
        root[:, used] = np.linalg.qr(design[:, used], mode="r")
    return root


def summed(roots: Sequence[Floats]) -> Floats:
    """The root of the sum of their matrices."""
    if roots[0].ndim == 1:
        return np.array(np.sqrt(sum(root * root for root in roots)))
    return root_of(np.concatenate(roots))


def whitening(root: Floats) -> Floats:
    """(p, rank) directions B with B'IB = 1, so that B B' inverts I where it can be inverted. Of a diagonal, (p,)."""
    norms = root if root.ndim == 1 else np.linalg.norm(root, axis=0)
    scales = np.divide(1, norms, out=np.zeros(len(norms)), where=(norms > 1e-150) & (norms < np.inf))
    if root.ndim == 1:
        return scales
    _, values, directions = np.linalg.svd(np.nan_to_num(root) * scales, full_matrices=False)
    kept = values > RANK_TOLERANCE * values.max(initial=0)
    return np.array(scales[:, None] * directions[kept].T / values[kept])


def null_space(root: Floats) -> Floats:
    """(p, p - rank): the directions that `whitening` leaves out."""
    norms = np.linalg.norm(root, axis=0)
    scales = 1 / np.where(norms > 1e-150, norms, 1)
    _, values, directions = np.linalg.svd(np.vstack([root * scales, np.zeros(len(norms))]))
    rank = int((values > RANK_TOLERANCE * values.max()).sum())
    return np.array(scales[:, None] * np.where(np.abs(directions) > 1e-9, directions, 0)[rank:].T)


def along(basis: Floats, coordinates: Floats) -> Floats:
    """B u."""
    return basis * coordinates if basis.ndim == 1 else basis @ coordinates


def solved(root: Floats, gradient: Floats) -> Floats:
    """The shortest step with I step = gradient."""
    basis = whitening(root)
    return along(basis, along(basis.T, gradient))


def independent_blocks(root: Floats) -> list[Ints]:
    """The sets of params between which I is zero, such as a regression's means and its spread."""
    norms = np.linalg.norm(root, axis=0)
    unit = root / np.where(norms > 0, norms, 1)
    is_joined, labels = (np.abs(unit.T @ unit) > 1e-9) | np.eye(len(norms), dtype=bool), np.arange(len(norms))
    while not np.array_equal(labels, labels := np.where(is_joined, labels, len(labels)).min(axis=1)):
        pass
    return [np.flatnonzero(labels == label) for label in np.unique(labels[norms > 0])]
