"""The check that lets a task multiply in float32."""

import numpy as np
import scipy.linalg

from dask_lda.core.arrays import Array, column_squares
from dask_lda.core.products import CentredRows

PROBE_ROWS = 2048
PROBE_DIRECTIONS = 8
# Below this eigenvalue of the within-class correlation, even random rounding nears the promised 1e-5.
LEAST_CORRELATION_EIGENVALUE = 3e-3
# The first check is the stricter, so that chance alone seldom makes a task start again.
ERROR_TO_START = 5e-6
ERROR_TO_FINISH = 1e-5


class UnsafeProductsError(Exception):
    """Float32 products passed the first check but not the last, so the rows must be read again."""


def probe_of(rows: CentredRows) -> CentredRows:
    return rows.take(slice(-PROBE_ROWS, None))


def single_precision_error(probe: CentredRows, scatter: Array, total_weight: float) -> float:
    """Estimate the relative error that float32 products leave in the weakest directions of `scatter`.

    The probe's float32 product is compared with float64 there, and the difference is scaled up to
    all the rows as if none of it averaged out, as indeed it does not on discrete data.
    """
    directions = _weak_directions(scatter)
    if directions is None:
        return np.inf
    single, double = probe.all_residuals(np.float32), probe.all_residuals(np.float64)
    rounded = np.einsum("ij,ij->j", directions, (single.T @ single).astype(np.float64) @ directions)
    errors = rounded - column_squares(double @ directions)
    probe_weight = len(probe.codes) if probe.weights is None else probe.weights.sum()
    return float(np.sqrt(np.mean(errors**2)) * total_weight / probe_weight)


def _weak_directions(scatter: Array) -> Array | None:
    """Some directions v of little scatter, scaled to vᵀSv = 1; None if one has too little."""
    if not scatter.any():
        return None
    constant = np.flatnonzero(scatter.diagonal() <= 0)
    spread = np.sqrt(np.where(scatter.diagonal() > 0, scatter.diagonal(), 1))
    correlation = scatter / spread / spread[:, None]
    correlation[constant, constant] = 1
    try:
        upper = np.linalg.cholesky(correlation).T
    except np.linalg.LinAlgError:
        return None
    directions = np.random.default_rng(0).standard_normal((len(scatter), PROBE_DIRECTIONS))
    directions[constant] = 0
    for _ in range(3):  # inverse iteration
        directions = scipy.linalg.cho_solve((upper, False), directions, check_finite=False)
        directions /= np.sqrt(column_squares(directions))
    eigenvalues = column_squares(upper @ directions)
    if not eigenvalues.min() >= LEAST_CORRELATION_EIGENVALUE:
        return None
    scaled: Array = directions / np.sqrt(eigenvalues) / spread[:, None]
    return scaled
