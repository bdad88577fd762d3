"""Map a reduction over the spans of a source, and merge the parts as a tree on the workers."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from dask.task_spec import DataNode, GraphNode, Task, TaskRef

from dask_lda.core.limits import ALWAYS_FITS, machine_memory, require_memory
from dask_lda.core.rows import RowBlock
from dask_lda.engine.progress import stage
from dask_lda.engine.scheduling import Scheduler, fresh_name
from dask_lda.engine.threads import Stoppable, one_blas_thread
from dask_lda.sources.base import MiB, Plan, Source, Span, SpanSize

T = TypeVar("T")

FAN_IN = 4
SPAN_BYTES = 256 * MiB
# Finishing and merging a span costs about as much as multiplying a few times d rows.
SPAN_ROWS_PER_FEATURE = 256


class Reduction(Protocol[T]):
    def reduce(self, blocks: Iterable[RowBlock]) -> T:
        """Reduce the blocks of one span, some of which may be empty."""

    def merge(self, parts: Sequence[T]) -> T: ...

    def memory(self, n_rows: float) -> float:
        """The bytes that a task needs beside its blocks, for a source of this many rows."""


def span_bytes(source: Source) -> float:
    return max(SPAN_BYTES, SPAN_ROWS_PER_FEATURE * source.n_features**2 * source.dtype.itemsize)


def reduce_source(source: Source, reduction: Reduction[T], title: str, working_width: int = 0) -> T:
    """One pass over the source. `working_width` is the values made of each row, if more than it has."""
    effort = max(1, working_width / source.n_features)
    small = source.is_local and (source.n_bytes or 0) * effort < 4 * MiB
    scheduler = Scheduler(1) if small else Scheduler.current(source.is_local)
    plan = source.plan(SpanSize(span_bytes(source) / effort**0.5, scheduler.threads))
    scheduler = within_memory(scheduler, source, plan, reduction)
    with stage(title, source.n_bytes):
        if small and len(plan.spans) == 1 and not plan.shared:
            return reduction.reduce(plan.spans[0]({}))  # not worth a graph
        return reduce_plan(scheduler, plan, reduction, title)


def task_memory(source: Source, plan: Plan, reduction: Reduction[Any]) -> float:
    # Rows of unknown number are watched as they come.
    return plan.block_bytes + reduction.memory(source.n_rows or 0)


def within_memory(scheduler: Scheduler, source: Source, plan: Plan, reduction: Reduction[Any]) -> Scheduler:
    """Refuse a task that cannot fit, and run fewer at once if not all can."""
    needed = task_memory(source, plan, reduction)
    if plan.block_bytes > needed / 2:
        what, way_out = "reading one row of chunks", "Rechunk the input to fewer rows in a chunk."
    else:
        what, way_out = f"a task on {source.n_features:,} features", "Select fewer features."
    if scheduler.memory is not None:
        way_out += " Or give each worker thread more memory."
    require_memory(needed, what, way_out, scheduler.memory)
    if scheduler.client is None and needed > ALWAYS_FITS:
        return replace(
            scheduler, threads=max(1, min(scheduler.threads, math.floor(machine_memory() / needed)))
        )
    return scheduler


def reduce_plan(
    scheduler: Scheduler,
    plan: Plan,
    reduction: Reduction[T],
    title: str,
    around: Callable[[int, Task], GraphNode] = lambda number, task: task,
) -> T:
    """`around` may wrap or replace the task of each span."""
    name, settings = fresh_name("reduce"), fresh_name("reduction")
    layer: dict[Any, GraphNode] = {**plan.shared, settings: DataNode(settings, reduction)}
    parallel = scheduler.threads > 1 and len(plan.spans) > 1
    steps = [(name, number) for number in range(len(plan.spans))]
    for key, span in zip(steps, plan.spans, strict=True):
        layer[key] = plan.task(
            key, _same, around(key[1], Task(None, _reduce_span, TaskRef(settings), span, parallel))
        )
    level = steps
    while len(level) > 1:
        name, groups = fresh_name("merge"), [level[i : i + FAN_IN] for i in range(0, len(level), FAN_IN)]
        level = [(name, number) for number in range(len(groups))]
        for key, group in zip(level, groups, strict=True):
            layer[key] = Task(key, _merge, TaskRef(settings), *map(TaskRef, group))
    result: T = scheduler.run(layer, level, plan.dependencies, steps, title)[0]
    return result


def _same(result: T) -> T:
    return result


def _reduce_span(reduction: Reduction[T], span: Span, parallel: bool) -> T:
    if not parallel:
        return reduction.reduce(Stoppable(span))
    with one_blas_thread:
        return reduction.reduce(Stoppable(span))


def _merge(reduction: Reduction[T], *parts: T) -> T:
    return reduction.merge(parts)
