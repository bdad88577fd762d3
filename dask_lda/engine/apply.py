"""Apply a rule to every row of a source: lazily, unless the source is in memory."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, GraphNode, Task, TaskRef

from dask_lda.core.arrays import Array
from dask_lda.core.rules import Rule
from dask_lda.engine.scheduling import Scheduler, fresh_name
from dask_lda.engine.threads import Stoppable, one_blas_thread
from dask_lda.sources.base import MiB, Plan, Source, Span, SpanSize
from dask_lda.storage.regions import Grid, Region, shape_of

SPAN_BYTES = 64 * MiB
SPAN_CHUNKS = 32
LARGEST_RESULT = 128 * MiB


@dataclass(frozen=True, repr=False)
class Meaning:
    """What a result is: its name in an output, its last dimension if it has one, and the model behind it."""

    name: str
    dim: str | None
    coordinate: Array | None
    model: Callable[[], str]
    attrs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, repr=False)
class Origin:
    """Where a lazy result comes from. `to_zarr` finds it in the result's graph."""

    source: Source
    plan: Plan
    meaning: Meaning
    model: str


class ResultLayer(MaterializedLayer):
    origin: Origin | None = None

    def __reduce__(self) -> tuple[Any, ...]:  # the origin stays on the client
        return MaterializedLayer, (self.mapping,)


def origin_of(result: Any) -> Origin | None:
    layer = result.dask.layers.get(result.name) if isinstance(result, da.Array) else None
    return layer.origin if isinstance(layer, ResultLayer) else None


def origins_in(result: Any) -> list[Origin]:
    layers = result.dask.layers.values()
    return [layer.origin for layer in layers if isinstance(layer, ResultLayer) and layer.origin]


def apply_rule(source: Source, rule: Rule, meaning: Meaning, allow_missing: bool) -> Any:
    """One result for each row, in the shape of the samples."""
    apply = functools.partial(_apply_to_span, allow_missing=allow_missing)
    values = _lazily(source, rule, apply, meaning) if source.is_lazy else _now(source, rule, apply)
    samples = source.samples
    if samples.xarray_coords is None:
        return values
    import xarray as xr

    attrs = {**samples.attrs, **meaning.attrs, "model": meaning.model()}
    dims = samples.dims if meaning.dim is None else (*samples.dims, meaning.dim)
    # Labels are often a coordinate called "class", which is also the dimension of probabilities.
    taken = {name: f"input_{name}" for name in (meaning.name, meaning.dim) if name in samples.xarray_coords}
    coords = samples.xarray_coords.to_dataset().rename_vars(taken).coords
    result = xr.DataArray(values, dims=dims, name=meaning.name, attrs=attrs).assign_coords(coords)
    return result if meaning.dim is None else result.assign_coords({meaning.dim: meaning.coordinate})


def _apply_to_span(
    rule: Rule, span: Span, shape: tuple[float, ...], parallel: bool, allow_missing: bool
) -> Array:
    if 0 in shape:
        return np.empty((*map(int, shape), *rule.shape), rule.dtype)
    with one_blas_thread if parallel else nullcontext():
        return span.arrange([rule.apply(block, allow_missing) for block in Stoppable(span)])


def _lazily(source: Source, rule: Rule, apply: Callable[..., Array], meaning: Meaning) -> Any:
    most_rows = LARGEST_RESULT / max(1, math.prod(rule.shape) * rule.dtype.itemsize)
    plan = source.plan(SpanSize(SPAN_BYTES, most_rows=most_rows, most_units=SPAN_CHUNKS))
    name, model = fresh_name(meaning.name), fresh_name("model")
    tasks: dict[Any, GraphNode] = {**plan.shared, model: DataNode(model, rule)}
    indices = itertools.product(*(range(len(sizes)) for sizes in plan.chunks))
    for index, shape, span in zip(indices, itertools.product(*plan.chunks), plan.spans, strict=True):
        key = (name, *index, *(0 for _ in rule.shape))
        tasks[key] = Task(key, apply, TaskRef(model), span, shape, len(plan.spans) > 1)
    layer = ResultLayer(tasks)
    layer.origin = Origin(source, plan, meaning, meaning.model())
    graph = HighLevelGraph.from_collections(name, layer, plan.dependencies)
    chunks = (*plan.chunks, *((size,) for size in rule.shape))
    return da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), rule.dtype))


def _now(source: Source, rule: Rule, apply: Callable[..., Array]) -> Array:
    work = (source.n_rows or 0) * max(source.n_features, rule.working_width)
    scheduler = Scheduler(1) if work < 2**20 else Scheduler.current(local=True)
    plan = source.plan(SpanSize(SPAN_BYTES, scheduler.threads))
    grid = Grid.of_chunks([[int(size) for size in sizes] for sizes in plan.chunks])
    regions = [grid[index] for index in grid]
    if len(regions) == 1:
        return apply(rule, plan.spans[0]({}), shape_of(regions[0]), False)
    results = np.empty((*(edges[-1] for edges in grid.edges), *rule.shape), rule.dtype)

    def fill(region: Region, span: Span) -> None:
        results[region] = apply(rule, span, shape_of(region), False)

    name = fresh_name("apply")
    layer = {
        (name, i): Task((name, i), fill, *pair)
        for i, pair in enumerate(zip(regions, plan.spans, strict=True))
    }
    scheduler.run(layer, list(layer), (), list(layer), "rows")
    return results
