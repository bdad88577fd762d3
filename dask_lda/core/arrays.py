"""Small operations on arrays that the rest of the core shares."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numkong
import numpy as np
import scipy.sparse
from numpy.typing import DTypeLike, NDArray

from dask_lda.core.devices import array_library, is_on_gpu, to_host
from dask_lda.core.recycling import recycled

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


def _like(rows: Array, dtype: DTypeLike) -> Array:
    """A recycled array in the same order in memory, which saves a transposition."""
    by_column = rows.strides[0] < rows.strides[1]
    return recycled(rows.shape[::-1], dtype).T if by_column else recycled(rows.shape, dtype)


def widen_halves(rows: Array) -> Array:
    """Float16 as float32, over ten times as quickly as NumPy casts it. Other types are left as they are."""
    if rows.dtype != np.float16 or is_on_gpu(rows) or not rows.flags.forc:
        return rows
    single = _like(rows, np.float32)
    numkong.astype(rows.ravel("K"), "float32", out=single.ravel("K"))
    return single


def convert(rows: Array, dtype: DTypeLike, origin: Array | None = None) -> Array:
    """The rows in this type, less any origin. They are copied only if that changes them."""
    rows = rows if rows.dtype == dtype else widen_halves(rows)
    if origin is None and rows.dtype == dtype:
        return rows
    converted = _like(rows, dtype)
    if origin is None or rows.dtype != dtype:
        np.copyto(converted, rows, casting="unsafe")
        rows = converted
    return converted if origin is None else np.subtract(rows, origin, out=converted)


def less_centres(rows: Array, codes: Array, centres: Array) -> Array:
    """Each row less the centre of its class, in the centres' type."""
    own: Array = (
        centres[codes]
        if is_on_gpu(rows)
        else centres.take(codes, 0, recycled(rows.shape, centres.dtype), "clip")  # checking needs a buffer
    )
    np.subtract(widen_halves(rows), own, out=own)
    return own


def sum_by_class(values: Array, codes: Array, n_classes: int, weights: Array | None = None) -> Array:
    """Weighted sums of the rows of each class, as one sparse product."""
    if is_on_gpu(values):
        xp = array_library("cuda")
        scattered: Array = xp.zeros((n_classes, values.shape[1]), values.dtype)
        xp.add.at(scattered, codes, values if weights is None else values * weights[:, None])
        return scattered
    n_rows = len(codes)
    weights = np.ones(n_rows, values.dtype) if weights is None else weights
    # Building a sparse matrix would take longer than either of these.
    if n_rows * n_classes <= 2**12:
        membership = (codes == np.arange(n_classes)[:, None]) * weights
    elif values.shape[1] == 1:
        return np.bincount(codes, values[:, 0] * weights, n_classes)[:, None].astype(values.dtype)
    else:
        membership = scipy.sparse.csc_array((weights, codes, np.arange(n_rows + 1)), (n_classes, n_rows))
    sums: Array = membership @ values
    return sums


def anchor_rows(codes: Array, n_classes: int, weights: Array | None) -> Array:
    """The position of each class's heaviest row."""
    anchors = np.zeros(n_classes, np.intp)
    order = np.arange(len(codes)) if weights is None else np.argsort(weights)
    anchors[codes[order]] = order  # the last stays
    return anchors


def means_by_class(values: Array, codes: Array, n_classes: int, weights: Array | None = None) -> Array:
    """Weighted class means, taken about a row of each class so that a constant stays exact."""
    anchors = values[anchor_rows(codes, n_classes, weights)].astype(float, copy=False)
    counts = np.bincount(codes, weights, n_classes)
    sums = sum_by_class(less_centres(values, codes, anchors), codes, n_classes, weights)
    means: Array = anchors + sums / np.where(counts > 0, counts, 1)[:, None]
    return means


def rows_by_class(codes: Array, n_classes: int) -> list[Array]:
    """The positions of each class's rows, in order."""
    order = np.argsort(codes.astype(np.min_scalar_type(n_classes)), kind="stable")  # a radix sort, if small
    return np.split(order, np.cumsum(np.bincount(codes, minlength=n_classes))[:-1])


def column_squares(values: Array) -> Array:
    squares: Array = np.einsum("ij,ij->j", values, values)
    return squares


def is_definite(matrix: Array) -> bool:
    try:
        np.linalg.cholesky(matrix.T)  # symmetric, and quicker for LAPACK to take transposed
    except np.linalg.LinAlgError:
        return False
    return True


def with_diagonal_added(matrix: Array, added: Array | float) -> Array:
    total = matrix.copy()
    total.flat[:: len(total) + 1] += added
    return total


def arithmetic_noise(n_features: int) -> float:
    """The share of a feature's scatter that float64 sums may have got wrong."""
    return max(256, 4 * min(n_features, 4096)) * EPSILON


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
