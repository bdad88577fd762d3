"""Small operations on arrays that the rest of the core shares."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from dask_lda.core.devices import array_library, is_on_gpu, to_host

Array: TypeAlias = NDArray[Any]

EPSILON = float(np.finfo(np.float64).eps)
SIGN_TIE = 1e-4


def tiles(n_rows: int, tile_rows: int) -> Iterator[slice]:
    for start in range(0, n_rows, tile_rows):
        yield slice(start, min(start + tile_rows, n_rows))


def dense(features: Any) -> Array:
    """A NumPy array, from one that may be sparse or on a GPU."""
    if type(features) is np.ndarray:
        return features
    values: Array = features.toarray() if scipy.sparse.issparse(features) else to_host(features)
    return values


def sum_by_class(values: Array, codes: Array, n_classes: int, weights: Array | None = None) -> Array:
    """Weighted sums of the rows of each class, as one sparse product."""
    if is_on_gpu(values):
        xp = array_library("cuda")
        scattered: Array = xp.zeros((n_classes, values.shape[1]), values.dtype)
        xp.add.at(scattered, codes, values if weights is None else values * weights[:, None])
        return scattered
    n_rows = len(codes)
    weights = np.ones(n_rows, values.dtype) if weights is None else weights
    membership = scipy.sparse.csc_array((weights, codes, np.arange(n_rows + 1)), shape=(n_classes, n_rows))
    sums: Array = membership @ values
    return sums


def means_by_class(values: Array, codes: Array, n_classes: int, weights: Array | None = None) -> Array:
    """Weighted class means, taken about a row of each class so that a constant stays exact."""
    anchor_rows = np.zeros(n_classes, np.intp)
    order = np.arange(len(codes)) if weights is None else np.argsort(weights)
    anchor_rows[codes[order]] = order  # the heaviest row comes last, and stays
    anchors = values[anchor_rows]
    counts = np.bincount(codes, weights, n_classes)
    sums = sum_by_class(values - anchors[codes], codes, n_classes, weights)
    means: Array = anchors + sums / np.where(counts > 0, counts, 1)[:, None]
    return means


def rows_by_class(codes: Array, n_classes: int) -> list[Array]:
    """The positions of each class's rows, in order."""
    order = np.argsort(codes.astype(np.min_scalar_type(n_classes)), kind="stable")  # a radix sort, if small
    return np.split(order, np.cumsum(np.bincount(codes, minlength=n_classes))[:-1])


def column_squares(values: Array) -> Array:
    squares: Array = np.einsum("ij,ij->j", values, values)
    return squares


def is_narrow_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" and dtype.itemsize <= 4


def rounding_of(dtype: np.dtype[Any]) -> float:
    """The relative spacing of values of this type, once they are in float64."""
    return float(np.finfo(dtype).eps) if is_narrow_float(dtype) else EPSILON


def stable_signs(directions: Array, total: Array) -> Array:
    """The sign that makes each column's largest coefficient positive, in units of the scatter `total`."""
    if not directions.size:
        return np.ones(directions.shape[1])
    sizes = np.abs(directions) * np.sqrt(total)[:, None]
    first_largest = (sizes >= (1 - SIGN_TIE) * sizes.max(axis=0)).argmax(axis=0)
    return np.where(directions[first_largest, np.arange(directions.shape[1])] < 0, -1.0, 1.0)
