"""From whatever the user passed to a `Source`."""

import math
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
import zarr
from zarr.abc.store import Store
from zarr.storage import StorePath

from dask_lda.core.arrays import Array
from dask_lda.core.selection import InputOptions
from dask_lda.core.statistics import columns_named
from dask_lda.errors import InputError
from dask_lda.sources.alignment import align, find_feature_axis
from dask_lda.sources.base import Samples, Source
from dask_lda.sources.columns import Column, DaskColumn, MemoryColumn, StoredColumn
from dask_lda.sources.feature_blocks import without_axis
from dask_lda.sources.grid import GridSource
from dask_lda.sources.location import Input
from dask_lda.sources.opened_stores import untouched_store
from dask_lda.sources.partitioned import UnsizedArraySource
from dask_lda.sources.zarr_input import ZarrInput, stored_column, stored_samples
from dask_lda.storage.folder import open_folder
from dask_lda.storage.stored_array import StoredArray

ROLES = ("labels", "weights", "groups")
LOCATIONS = (str, os.PathLike, Store, StorePath, zarr.Group, Input)


@dataclass(frozen=True)
class Request:
    """How to open some features.

    sides : the labels, weights and groups: each an array, a name, or None
    feature_names : the features that a model was fitted on; named input is put in their order
    feature_dim : the dimension that they lay along
    """

    sides: tuple[Any, Any, Any] = (None, None, None)
    options: InputOptions = InputOptions()
    feature_names: tuple[str, ...] | None = None
    feature_dim: str | None = None


def open_source(features: Any, request: Request) -> Source:
    if isinstance(features, LOCATIONS):
        return _open_location(features if isinstance(features, Input) else Input(features), request)
    if _is_xarray(features):
        return _open_xarray(features, request)
    if any(_is_unsized(array) for array in (features, *request.sides)):
        return _open_unsized(features, request)
    if not isinstance(features, np.ndarray | da.Array | zarr.Array) or features.dtype.kind == "O":
        features = _as_numbers(features)
    return open_columns([_column(features, "features", request)], request)


def _is_xarray(value: Any) -> bool:
    xarray = sys.modules.get("xarray")
    return xarray is not None and isinstance(value, xarray.DataArray | xarray.Dataset)


def _is_unsized(value: Any) -> bool:
    return isinstance(value, da.Array) and any(map(math.isnan, value.shape))


def _as_numbers(features: Any) -> Any:
    if scipy.sparse.issparse(features):
        return features.tocsr()
    try:
        values = np.asarray(features)
        return values.astype(float) if values.dtype.kind == "O" else values
    except ValueError as error:
        raise InputError(f"the features must be a rectangular array of numbers: {error}") from None


def _open_location(location: Input, request: Request) -> Source:
    group, options = ZarrInput(location.location, location.storage_options), request.options

    def named(name: str, role: str) -> StoredColumn:
        return stored_column(group.array(name), f"{role} {name!r}", options)

    sides: Any = [
        named(side, role) if isinstance(side, str) else side
        for side, role in zip(request.sides, ROLES, strict=True)
    ]
    names = location.feature_list
    if (
        names is None
        and request.feature_names
        and request.feature_dim is None
        and group.has(request.feature_names[0])
    ):
        names = list(request.feature_names)
    request, keep = replace(request, sides=tuple(sides)), [group.array(name) for name in location.keep]
    if names is not None and len(names) > 1:
        source = open_columns([named(name, "feature") for name in names], request, names=names, keep=keep)
    else:
        array = group.main_array(names[0] if names else None, "X")
        name = f"features {array.folder.address.rpartition('/')[2]!r}"
        source = open_columns([stored_column(array, name, options)], request, keep=keep)
    source.folders += (group.folder,)
    return source


def _open_xarray(features: Any, request: Request) -> Source:
    from dask_lda.sources import labelled

    sides: Any = [
        labelled.member(features, side) if isinstance(side, str) else side for side in request.sides
    ]
    rounding = None
    if hasattr(features, "data_vars"):
        features, rounding = labelled.stack_variables(features, request.sides, request.feature_names)
        if len(rounding) == 1 and not _spans(
            sides[0], features.ndim - 1
        ):  # the one variable is the feature array
            features, rounding = features.isel(variable=0, drop=True), None
        else:
            request = replace(request, options=replace(request.options, feature_dim="variable"))
    request = replace(request, sides=tuple(sides))
    source = open_columns([_column(features, "features", request)], request, rounding=rounding)
    source.samples = labelled.samples_of(features, source.samples.dims)
    return source


def _spans(labels: Any, n_dims: int) -> bool:
    return n_dims == 1 or (labels is not None and np.ndim(labels) == n_dims)


def _open_unsized(features: Any, request: Request) -> Source:
    def sized() -> Source:
        known = [
            array.copy().compute_chunk_sizes() if _is_unsized(array) else array
            for array in (features, *request.sides)
        ]
        return open_source(known[0], replace(request, sides=tuple(known[1:])))

    in_rows = _is_unsized(features) and features.ndim == 2 and not math.isnan(features.shape[1])
    if in_rows and request.options.feature_dim is None and features.dtype.kind in "biuf":
        given = [side for side in request.sides if side is not None]
        if all(_is_unsized(side) and side.numblocks == features.numblocks[:1] for side in given):
            return UnsizedArraySource(features, request.sides, request.options, sized)
    return sized()


def open_columns(
    features: Sequence[Column],
    request: Request,
    *,
    names: Sequence[str] | None = None,
    rounding: Array | None = None,
    keep: Sequence[StoredArray] = (),
) -> Source:
    first, options = features[0], request.options
    sides = [
        None if side is None else _side(side, role, first, request)
        for side, role in zip(request.sides, ROLES, strict=True)
    ]
    axis = None
    if len(features) == 1:
        axis = find_feature_axis(first, sides[0], options.feature_dim, request.feature_dim)
        if names is None and first.dims and (index := first.index(first.dims[axis])) is not None:
            names = index.astype(str).tolist()
    for other in features[1:]:
        if align(other, first, None) != tuple(range(len(first.shape))):
            raise InputError(f"{other.name} has dimensions {other.dims}, but {first.name} has {first.dims}.")

    feature_names = tuple(names) if names is not None and len(set(names)) == len(names) else None
    order = None
    if feature_names and request.feature_names and feature_names != request.feature_names:
        order, feature_names = columns_named(request.feature_names, feature_names), request.feature_names

    shape = without_axis(first.shape, axis)
    unnamed = ("sample",) if len(shape) == 1 else tuple(f"dim_{number}" for number in range(len(shape)))
    samples = Samples(without_axis(first.dims, axis) if first.dims else unnamed)
    if isinstance(first, StoredColumn):
        samples = stored_samples(first.source.array, samples.dims, shape, keep)
    return GridSource(
        features,
        axis,
        sides,
        options,
        samples=samples,
        feature_names=feature_names,
        order=order,
        rounding=rounding,
    )


def _side(values: Any, role: str, features: Column, request: Request) -> Column:
    if isinstance(values, Column):
        return values
    if isinstance(values, LOCATIONS):
        if isinstance(values, str) and "/" not in values and not values.endswith(".zarr"):
            raise InputError(
                f"the {role} are given by name, {values!r}, but the features have no named parts."
            )
        location = values if isinstance(values, Input) else Input(values)
        names = location.feature_list
        array = ZarrInput(location.location, location.storage_options).main_array(
            names[0] if names else None, "y"
        )
        return stored_column(array, role, request.options)
    if role == "weights" and np.isscalar(values):
        values = np.broadcast_to(values, features.shape[:-1])
    if not isinstance(values, np.ndarray | da.Array | zarr.Array) and not _is_xarray(values):
        plain = np.asarray(values)
        mixed = (
            plain.dtype.kind == "U"
            and isinstance(values, list)
            and not all(isinstance(v, str) for v in values)
        )
        values = np.array(values, object) if mixed else plain  # NumPy would make NaN the text "nan"
    if role == "labels" and len(features.shape) == 2 and values.shape[1:] == (1,):
        from sklearn.utils.validation import column_or_1d

        column_or_1d(np.zeros((1, 1)), warn=True)  # scikit-learn's own warning about a column vector
        values = values[:, 0]
    return _column(values, role, request)


def _column(values: Any, name: str, request: Request) -> Column:
    options = request.options
    if _is_xarray(values):
        from dask_lda.sources import labelled

        data = labelled.values_of(values, options.ignore_label if name == "labels" else None)
        return replace(
            _column(data, name if values.name is None else f"{name} {values.name!r}", request),
            dims=tuple(map(str, values.dims)),
            index=lambda dim: labelled.index_of(values, dim),
        )
    if isinstance(values, zarr.Array):
        return stored_column(StoredArray(open_folder(values.store_path)), name, options)
    if isinstance(values, da.Array):
        # A reduction need not keep to Dask's blocks, so it reads the store by the quicker way.
        if request.sides[0] is not None and (stored := untouched_store(values)) is not None:
            array = StoredArray(open_folder(stored.store_path), stored)
            return replace(
                stored_column(array, name, replace(options, absent_chunks="fill"), decode=False), dims=None
            )
        return DaskColumn(name=name, shape=values.shape, dtype=values.dtype, array=values)
    values = np.asarray(values) if isinstance(values, np.matrix) else values
    values = values.astype(object) if values.dtype.kind == "T" else values
    return MemoryColumn(name=name, shape=values.shape, dtype=values.dtype, values=values)
