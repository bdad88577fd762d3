"""pandas and Dask data frames, as arrays."""

import itertools
import math
import operator
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
from dask.task_spec import Task, TaskRef

from dask_lda.core.arrays import Array, rounding_of
from dask_lda.core.statistics import columns_named
from dask_lda.errors import InputError
from dask_lda.sources.array_columns import is_frame, is_lazy_frame
from dask_lda.sources.base import ROLES, feature_name
from dask_lda.sources.tables.table import as_labels, not_numbers


@dataclass(frozen=True, repr=False)
class FrameArrays:
    features: Any
    sides: tuple[Any, Any, Any]
    names: tuple[str, ...] | None
    rounding: Array


def frame_arrays(frame: Any, sides: Sequence[Any], fitted: tuple[str, ...] | None) -> FrameArrays:
    """`sides` may name columns, or be series of the same rows. `fitted` are a model's feature names."""
    if frame.ndim != 2:
        raise InputError("the features are a Series. Reshape your data: use to_frame() for one feature.")
    named = [side for side in sides if isinstance(side, str)]
    for name in named:
        if name not in frame.columns:
            raise InputError(f"there is no column {name!r}. There are: {list(frame.columns)[:20]}.")
    if not frame.columns.is_unique:
        raise InputError(f"two columns are called {frame.columns[frame.columns.duplicated()][0]!r}.")
    columns = [name for name in frame.columns if name not in named]
    names = [feature_name(name) for name in frame.columns.drop(named).to_numpy()]
    numbered = columns == list(range(len(columns)))  # as pandas does when it is given no names
    has_names = not numbered or (fitted is not None and set(fitted) <= set(names))
    if has_names and fitted is not None:
        columns, names = [columns[position] for position in columns_named(fitted, names)], list(fitted)
    if not is_lazy_frame(frame):
        sides = [side.compute() if is_lazy_frame(side) else side for side in sides]
    _refuse_labels_among_features(frame, columns, sides[0])
    dtypes = frame.dtypes
    types = [_feature_dtype(name, dtypes[name]) for name in columns]
    dtype = np.result_type(*set(types)) if types else np.dtype(float)

    inner = [side if _is_paired(side, role, frame) else None for side, role in zip(sides, ROLES, strict=True)]
    if is_lazy_frame(frame):
        features, *found = _lazy_arrays(frame, columns, dtype, inner)
    else:
        features, *found = _arrays(frame, *inner, columns=columns, dtype=dtype, strict=False)
    merged: Any = tuple(side if array is None else array for side, array in zip(sides, found, strict=True))
    rounding = np.array([rounding_of(kind) for kind in types])
    return FrameArrays(features, merged, tuple(names) if has_names else None, rounding)


def _refuse_labels_among_features(frame: Any, columns: Sequence[Any], labels: Any) -> None:
    if not is_frame(labels) or labels.ndim != 1 or labels.name not in columns:
        return
    own = frame[labels.name]
    if own._name == getattr(labels, "_name", None) if is_lazy_frame(frame) else own.equals(labels):
        raise InputError(
            f"column {labels.name!r} is both the labels and a feature. Drop it from the features, "
            "or give the labels by name."
        )


def require_same_order(indexes: Iterable[Any], sides: Sequence[Any]) -> None:
    """A series pairs with an xarray object by position, unless its index is a shuffled coordinate."""
    for index, (role, side) in itertools.product(indexes, zip(ROLES, sides, strict=True)):
        if (
            isinstance(side, pd.Series)
            and len(side) == len(index)
            and not _same_rows(side.index, index, False)
        ):
            raise InputError(
                f"the index of the {role} is the coordinate {index.name!r} in another order. Align the two; "
                f"or, to pair them by position, pass the {role} as an array."
            )


def _is_paired(side: Any, role: str, frame: Any) -> bool:
    """Whether it is a column of the frame, or a series whose index can be compared with the frame's."""
    if not is_frame(side) or side.ndim != 1:
        return isinstance(side, str)
    if not is_lazy_frame(frame):
        return len(side) == len(frame)
    if not is_lazy_frame(side) or side.npartitions != frame.npartitions:
        raise InputError(
            f"the features are in {frame.npartitions:,} partitions and the {role} are not, so their rows "
            f"cannot be matched. Assign the {role} to the frame and name that column; or, to pair them by "
            "position, pass them as an array."
        )
    return True


def _feature_dtype(name: Any, kind: Any) -> np.dtype[Any]:
    if isinstance(kind, pd.SparseDtype):
        kind = kind.subtype
    if isinstance(kind, np.dtype) and kind.kind in "biufcO":
        return np.dtype(float) if kind.kind == "O" else kind
    if kind.kind not in "biuf":
        raise not_numbers(name, kind)
    return np.dtype(kind.numpy_dtype if kind.kind == "f" else float)  # which leaves room for NaN


def _matrix(features: pd.DataFrame, dtype: np.dtype[Any]) -> Array:
    kinds = features.dtypes
    if all(isinstance(kind, np.dtype) and kind.kind != "O" for kind in set(kinds)):
        plain: Array = features.to_numpy(dtype)
        return plain
    columns = np.empty(features.shape[::-1], dtype)
    for values, (name, column) in zip(columns, features.items(), strict=True):
        if column.dtype == object:
            kind = pd.api.types.infer_dtype(column)
            if kind not in ("floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty"):
                raise not_numbers(name, f"object ({kind})")
        values[:] = column.to_numpy(dtype, na_value=np.nan) if column.hasnans else column.to_numpy(dtype)
    return columns.T


def series_values(series: Any) -> Any:
    """Labels, weights or groups as an array, in which nullable integers are still integers."""
    if is_lazy_frame(series):
        if series.ndim == 2:
            raise InputError("labels and weights must be one column of a Dask frame, not a whole frame.")
        return _lazy_arrays(series.to_frame("values"), [], np.dtype(float), ["values"])[1]
    if series.ndim == 2:
        return np.asarray(series)
    kind = series.dtype.categories.dtype if isinstance(series.dtype, pd.CategoricalDtype) else series.dtype
    if isinstance(series.dtype, np.dtype) or kind == np.dtype(object):
        return np.asarray(series)
    if isinstance(kind, pd.IntervalDtype | pd.PeriodDtype):  # as text, which a saved model can hold
        series = series.astype("string")
    return as_labels(pa.array(series))


def _same_rows(ours: Any, theirs: Any, strict: bool) -> bool:
    """Unless `strict`, rows pair by position as in scikit-learn, if one index is no shuffle of the other."""
    return bool(ours.equals(theirs) or not (strict or ours.isin(theirs).all()))


def _arrays(
    frame: pd.DataFrame, *sides: Any, columns: list[Any], dtype: np.dtype[Any], strict: bool
) -> tuple[Any, ...]:
    found = []
    for role, side in zip(ROLES, sides, strict=False):
        if isinstance(side, str):
            side = frame[side]
        elif side is not None and not _same_rows(side.index, frame.index, strict):
            raise InputError(
                f"the features and the {role} have different indexes ({len(frame):,} rows from "
                f"{frame.index[:3].tolist()}, and {len(side):,} from {side.index[:3].tolist()}). Take "
                f"both from one frame; or, to pair them by position, pass the {role} as an array."
            )
        found.append(None if side is None else series_values(side))
    return _matrix(frame[columns], dtype), *found


def _lazy_arrays(frame: Any, columns: list[Any], dtype: np.dtype[Any], sides: Sequence[Any]) -> list[Any]:
    """One expression gives the features and the sides, so that each partition is computed once."""
    import dask.dataframe as dd

    named = [side for side in sides if isinstance(side, str)]
    parts = dd.map_partitions(
        _arrays,
        frame[list(dict.fromkeys([*columns, *named]))],
        *sides,
        columns=columns,
        dtype=dtype,
        strict=True,
        meta=(None, object),
        enforce_metadata=False,
        transform_divisions=False,
    ).optimize()
    graph, keys = dict(parts.__dask_graph__()), parts.__dask_keys__()

    def array(number: int, kind: Any, *width: int) -> Any:
        name, zeros = f"frame-{number}-{uuid.uuid4().hex}", (0,) * len(width)
        tasks = {
            (name, i, *zeros): Task((name, i, *zeros), operator.getitem, TaskRef(key), number)
            for i, key in enumerate(keys)
        }
        chunks = ((math.nan,) * len(keys), *((size,) for size in width))
        return da.Array(graph | tasks, name, chunks, meta=np.empty((0, *zeros), kind))

    return [
        array(0, dtype, len(columns)),
        *(None if side is None else array(number, object) for number, side in enumerate(sides, 1)),
    ]
