"""Map a reduction over the spans of a source, and merge the parts as a tree on the workers."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Protocol, TypeAlias, TypeVar

from dask.task_spec import DataNode, GraphNode, Task, TaskRef
from dask.typing import Key

from dask_lda.core.limits import FEWER_FEATURES
from dask_lda.core.reductions.sampling import DrawSample
from dask_lda.core.rows import RowBlock
from dask_lda.engine.fusing import BUNDLE
from dask_lda.engine.lanes import reduce_in_lanes
from dask_lda.engine.progress import stage
from dask_lda.engine.scheduling import Pass, Scheduler, fresh_name
from dask_lda.engine.threads import Stoppable, one_blas_thread
from dask_lda.sources.base import MiB, Plan, Source, Span, SpanSize

T = TypeVar("T")
Call: TypeAlias = tuple[Callable[..., object], *tuple[object, ...]]  # a function and its arguments

FAN_IN = BUNDLE
LARGEST_COPIED = 2**14  # into each task; a larger reduction goes into the graph once
SPAN_BYTES = 512 * MiB  # each task takes some milliseconds to choose its products
# Finishing and merging a span costs about as much as multiplying a few times d rows.
SPAN_ROWS_PER_FEATURE = 256


class Reduction(Protocol[T]):
    def reduce(self, blocks: Iterable[RowBlock]) -> T:
        """Reduce the blocks of one span, some of which may be empty. An iterator of them has no bound."""

    def merge(self, parts: Sequence[T]) -> T: ...

    def memory(self, n_rows: float) -> float:
        """The bytes that a task needs beside its blocks, for a source of this many rows."""


def _is_small(source: Source, working_width: int) -> bool:
    n_bytes = math.inf if source.n_bytes is None else source.n_bytes
    return source.is_local and n_bytes * max(1, working_width / source.n_features) < 4 * MiB


def _scheduler_for(source: Source, working_width: int) -> Scheduler:
    return Scheduler(1) if _is_small(source, working_width) else Scheduler.current(source.is_local)


def _even_spans(
    source: Source, reduction: Reduction[T], working_width: int, scheduler: Scheduler
) -> SpanSize:
    widening = max(1, working_width / source.n_features)
    n_merged = min(source.n_features**2, reduction.memory(math.inf) / 32)  # not all results are d × d
    n_bytes = max(SPAN_BYTES, SPAN_ROWS_PER_FEATURE * n_merged * source.dtype.itemsize)
    return SpanSize(n_bytes / widening**0.5, scheduler.threads)


def plan_reduction(
    source: Source, reduction: Reduction[T], working_width: int = 0, size: SpanSize | None = None
) -> Pass:
    """`working_width` is the values made of each row, if more than it has.

    Unless their `size` is given, the spans are shared evenly among the current scheduler's threads.
    """
    size = size or _even_spans(source, reduction, working_width, _scheduler_for(source, working_width))
    plan = source.plan(size)
    # Rows of unknown number are watched as they come.
    return Pass(source, plan, plan.chunks, reduction.memory(source.n_rows or 0), FEWER_FEATURES)


def reduce_source(source: Source, reduction: Reduction[T], title: str, working_width: int = 0) -> T:
    """Make the pass that `plan_reduction` plans."""
    scheduler = _scheduler_for(source, working_width)
    size = _even_spans(source, reduction, working_width, scheduler)
    planned = plan_reduction(source, reduction, working_width, size)
    scheduler = planned.within_memory(scheduler)
    with stage(title, source.n_bytes):
        if (spans := source.flowing()) is not None:
            return reduction.merge(reduce_in_lanes(reduction.reduce, spans, scheduler.threads))
        if _is_small(source, working_width) and planned.n_tasks == 1 and not planned.plan.shared:
            return reduction.reduce(planned.plan.spans[0]({}))  # not worth a graph
        return reduce_plan(scheduler, planned.plan, reduction, title)


def draw_sample(source: Source, size: int, seed: int) -> RowBlock:
    """At most `size` labelled rows in float64, spread evenly over the classes, the same for any chunking."""
    sampling = DrawSample(size, seed, source.n_features)
    return sampling.finish(reduce_source(source.numbered(), sampling, "sampling"))


def reduce_plan(
    scheduler: Scheduler,
    plan: Plan,
    reduction: Reduction[T],
    title: str,
    around: Callable[[int, Call], Call] = lambda number, call: call,
) -> T:
    """`around` may wrap or replace the call that reduces each span."""
    name, layer = fresh_name("reduce"), dict[Key, GraphNode](plan.shared)
    settings: DataNode | TaskRef = DataNode(None, reduction)
    # A key that every worker holds makes the scheduler weigh every worker for each merge.
    if scheduler.client is not None and _sent_bytes(reduction) > LARGEST_COPIED:
        key: Key = fresh_name("reduction")
        layer[key], settings = DataNode(key, reduction), TaskRef(key)
    parallel = scheduler.threads > 1 and len(plan.spans) > 1
    steps = [(name, number) for number in range(len(plan.spans))]
    for number, span in enumerate(plan.spans):
        call = around(number, (_reduce_span, settings, span, parallel))
        layer[steps[number]] = plan.task(steps[number], *call)
    level = steps
    while len(level) > 1:
        name, groups = fresh_name("merge"), [level[i : i + FAN_IN] for i in range(0, len(level), FAN_IN)]
        level = [(name, number) for number in range(len(groups))]
        for key, group in zip(level, groups, strict=True):
            layer[key] = Task(key, _merge, settings, *map(TaskRef, group))
    result: T = scheduler.run(layer, level, plan.dependencies, steps, title)[0]
    return result


def _sent_bytes(value: object) -> int:
    from distributed.protocol.pickle import dumps

    return len(dumps(value))


def _reduce_span(reduction: Reduction[T], span: Span, parallel: bool) -> T:
    with one_blas_thread if parallel else nullcontext():
        return reduction.reduce(Stoppable(span))


def _merge(reduction: Reduction[T], *parts: T) -> T:
    return reduction.merge(parts)
