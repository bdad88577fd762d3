"""Results as slabs: Arrow tables of consecutive rows, which tasks make."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import dask.array as da
import numpy as np
import pyarrow as pa
import xarray as xr
from dask.delayed import Delayed
from dask.task_spec import DataNode, Task, TaskRef
from dask.typing import Key

from dask_lda.core.arrays import Array
from dask_lda.core.labels import as_text
from dask_lda.engine.scheduling import fresh_name
from dask_lda.errors import InputError
from dask_lda.outputs.contents import Contents
from dask_lda.outputs.kinds import OTHER_KIND, RESULT_KINDS
from dask_lda.sources.base import SharedTasks
from dask_lda.sources.dask import is_unsized, with_known_sizes
from dask_lda.sources.tables.source import TableSource
from dask_lda.stores.digest import digest
from dask_lda.stores.variables import Variable

SLAB_ROWS = 2**18
CF_ENCODING = {"scale_factor", "add_offset", "units", "missing_value", "_Unsigned"}


@dataclass(frozen=True, repr=False)
class Field:
    """How a variable becomes columns: one, one for each entry of its last dimension, or one of lists."""

    columns: Sequence[str]
    dims: tuple[str, ...]
    attrs: Mapping[str, Any]
    list_size: int | None = None

    @classmethod
    def of(cls, columns: Sequence[str], variable: Variable, list_size: int | None) -> "Field":
        attrs = {key: value for key, value in variable.attrs.items() if key != "_FillValue"}
        if (mark := variable.no_data()) is not None:
            # xarray would mask integers by way of floats, which spoils large ids.
            are_ids = variable.data.dtype.kind in "iu" and not attrs.keys() & CF_ENCODING
            attrs["missing_label" if are_ids else "_FillValue"] = mark
        return cls(columns, variable.dims, attrs, list_size)

    def arrays(self, values: Array, sizes: Mapping[str, int]) -> list[pa.Array]:
        variable = xr.Variable(self.dims, values, dict(self.attrs))
        if "missing_label" not in self.attrs:  # coordinates come as they are stored
            variable = xr.decode_cf(xr.Dataset({"values": variable}), decode_coords=False)["values"].variable
        last = {str(dim): size for dim, size in variable.sizes.items() if dim not in sizes}
        cells = cast(Any, variable).set_dims({**sizes, **last}).values
        if self.list_size is None:
            columns = np.ascontiguousarray(cells.reshape(-1, len(self.columns)).T)
            return [self._as_arrow(column) for column in columns]
        # An index takes no nulls, so an incomplete row stays a vector of NaN.
        entries = pa.array(cells.ravel()) if cells.dtype.kind == "f" else self._as_arrow(cells.ravel())
        return [pa.FixedSizeListArray.from_arrays(entries, self.list_size)]

    def _as_arrow(self, values: Array) -> pa.Array:
        missing = values == self.attrs["missing_label"] if "missing_label" in self.attrs else None
        values = as_text(values) if values.dtype.kind in "ST" else values
        has_nulls = values.dtype.kind != "f" or bool(np.isnan(values).any())  # Arrow is slower to look
        try:
            return pa.array(
                values, pa.string() if values.dtype.kind == "O" else None, missing, from_pandas=has_nulls
            )
        except (pa.ArrowException, TypeError):  # such as the dates of an unusual calendar
            return pa.array(as_text(values), mask=missing)


def _fields(
    variables: Mapping[str, Variable], main: Sequence[str], dims: Sequence[str], vectors: bool
) -> dict[str, Field]:
    fields = {}
    for name in [*(name for name in variables if name not in main), *main]:
        variable, columns = variables[name], [name]
        beyond = [dim for dim in variable.dims if dim not in dims]
        if name not in main and (beyond or not variable.dims):
            continue
        size = variable.data.shape[variable.dims.index(beyond[0])] if beyond else None
        if size is not None and not vectors:
            entries = np.asarray(variables[beyond[0]].data) if beyond[0] in variables else np.arange(size)
            start = RESULT_KINDS.get(name, OTHER_KIND).column or name
            columns = [f"{start}_{entry}" for entry in as_text(entries)]
        fields[name] = Field.of(columns, variable, size if vectors else None)
    if vectors and all(field.list_size is None for field in fields.values()):
        raise InputError(f"vectors is for results with several values in a row, which {main[0]!r} has not.")
    return fields


@dataclass(frozen=True, repr=False)
class Slabs:
    """tasks, lazy : a task for each slab, and the Dask collections that they need
    dim, sizes : the dimension along which the slabs follow each other, and their lengths
    """

    contents: Contents
    fields: Mapping[str, Field]
    tasks: dict[Key, Task]
    lazy: list[object]
    dim: str
    sizes: tuple[int, ...]

    @property
    def about(self) -> dict[str, Any]:
        """What the columns' names do not say."""
        lists = [field for field in self.fields.values() if field.list_size is not None]
        about: dict[str, Any] = {"model": self.contents.model_id}
        if "class" in self.contents.variables and any("class" in field.dims for field in lists):
            about["classes"] = as_text(np.asarray(self.contents.variables["class"].data)).tolist()
        return about

    @property
    def n_bytes(self) -> float:
        """About the size of the largest, or NaN."""
        whole: float = sum(self.contents.variables[name].data.nbytes for name in self.contents.results)
        return whole * max(self.sizes) / (sum(self.sizes) or 1)

    @property
    def measures(self) -> set[str]:
        """The columns of scores and probabilities, in which values hardly repeat."""
        names = filter(self.contents.holds_measures, self.contents.results)
        return {column for name in names for column in self.fields[name].columns}

    def fingerprints(self) -> list[str] | None:
        """For each slab, a text that changes whenever it would. None unless the stored input tells."""
        contents, of_result = self.contents, self.contents.fingerprinters()
        if len(of_result) < len(contents.results):
            return None
        samples = [description.samples for description in contents.descriptions.values()]
        others = [variable.data for name, variable in contents.variables.items() if name not in of_result]
        held = [data for data in others if not isinstance(data, da.Array)]
        stored = [each.identity() for each in samples]
        if None in stored or (len(held) < len(others) and any(each.xarray_coords for each in samples)):
            return None
        fields = [vars(field) for field in self.fields.values()]
        common = digest(stored, [each.kept for each in samples], fields, self.about, *held)

        def of_rows(name: str, start: int, stop: int) -> str:
            variable = contents.variables[name]
            sides = zip(variable.dims, variable.data.shape, strict=True)
            return of_result[name](
                tuple(slice(start, stop) if dim == self.dim else slice(0, size) for dim, size in sides)
            )

        edges = itertools.pairwise([0, *itertools.accumulate(self.sizes)])
        return [digest(common, [of_rows(name, *rows) for name in of_result]) for rows in edges]


def slabs_of(contents: Contents, vectors: bool) -> Slabs:
    variables, main = contents.variables, contents.results
    first, dims = variables[main[0]], contents.sample_dims
    table = next((source for source in contents.sources if isinstance(source, TableSource)), None)
    kept = table.kept.names if table is not None else []
    variables = {name: variable for name, variable in variables.items() if name not in kept}
    if dims[1:]:  # without a column for each dimension, the rows of a cube could not be told apart
        shape = dict(zip(first.dims, first.data.shape, strict=True))
        variables = {dim: Variable((dim,), np.arange(shape[dim])) for dim in dims} | variables
    fields = _fields(variables, main, dims, vectors)
    names = [*kept, *(column for field in fields.values() for column in field.columns)]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise InputError(f"the output would have two columns called {twice!r}.")

    data = {name: variables[name].data for name in fields}
    if len({array.numblocks[0] if is_unsized(array) else None for array in data.values()}) > 1:
        data = dict(zip(data, with_known_sizes(list(data.values())), strict=True))
    sizes = _slab_sizes(data[main[0]], first.dims.index(dims[0]))
    axes = {
        name: field.dims.index(dims[0]) if dims[0] in field.dims else None for name, field in fields.items()
    }
    data = {name: _in_slabs(name, data[name], axes[name], sizes) for name in fields}
    blocks = [_blocks(data[name], axes[name], sizes) for name in fields]
    shared: SharedTasks = {}
    keys = table.kept_nodes(sizes, shared) if table is not None and kept else [None] * len(sizes)
    slab, step = functools.partial(_slab, list(fields.values()), dims, names), fresh_name("slab")
    slabs = enumerate(zip(keys, *blocks, strict=True))
    lazy: list[object] = [array for array in data.values() if isinstance(array, da.Array)]
    lazy += [Delayed(key, {key: node}) for key, node in shared.items()]
    tasks: dict[Key, Task] = {(step, i): Task((step, i), slab, *parts) for i, parts in slabs}
    return Slabs(contents, fields, tasks, lazy, dims[0], sizes)


def _slab_sizes(result: Array | da.Array, axis: int) -> tuple[int, ...]:
    if isinstance(result, da.Array):
        return tuple(result.chunks[axis])
    length = result.shape[axis]
    step = max(1, SLAB_ROWS * length // max(1, result.size))
    return tuple(min(step, length - start) for start in range(0, max(1, length), step))


def _in_slabs(
    name: str, data: Array | da.Array, axis: int | None, sizes: tuple[int, ...]
) -> Array | da.Array:
    """If it is lazy, with one block for each slab. `axis` is None if every slab needs all of it."""
    if axis is not None and not math.isnan(data.shape[axis]) and data.shape[axis] != sum(sizes):
        raise InputError(f"{name!r} has {data.shape[axis]:,} rows, but another result has {sum(sizes):,}.")
    if isinstance(data, da.Array) and not is_unsized(data):
        data = data.rechunk(tuple(sizes if i == axis else -1 for i in range(data.ndim)))
    return data


def _blocks(
    data: Array | da.Array, axis: int | None, sizes: tuple[int, ...]
) -> list[DataNode] | list[TaskRef]:
    """For each slab, the node that gives its part of an array."""
    if isinstance(data, da.Array):
        indices = ([slab if i == axis else 0 for i in range(data.ndim)] for slab in range(len(sizes)))
        return [TaskRef((data.name, *index)) for index in indices]
    edges = list(itertools.accumulate(sizes))[:-1]
    parts = [data] * len(sizes) if axis is None else np.split(data, edges, axis)
    return [DataNode(None, part) for part in parts]


def _slab(
    fields: list[Field], dims: list[str], names: list[str], kept: pa.Table | None, *blocks: Array
) -> pa.Table:
    lengths: dict[str, int] = {}
    for field, block in zip(fields, blocks, strict=True):
        for dim, size in zip(field.dims, block.shape, strict=True):
            if lengths.setdefault(dim, size) != size:
                raise InputError("the results are not for the same rows. Write each to an output of its own.")
    sizes = {dim: lengths[dim] for dim in dims}
    arrays = [
        array for field, block in zip(fields, blocks, strict=True) for array in field.arrays(block, sizes)
    ]
    return pa.table([*(() if kept is None else kept.columns), *arrays], names)
