"""Reduce rows that come only once, in this process and as they come."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import TypeVar

from dask_lda.core.rows import RowBlock
from dask_lda.engine.threads import one_blas_thread
from dask_lda.sources.base import Span

T = TypeVar("T")

SPANS_FOR_EACH_THREAD = 3  # that may be under way, so that a short delay in one lane stops no other


def reduce_in_lanes(
    reduce: Callable[[Iterator[RowBlock]], T], spans: Iterable[Span], threads: int
) -> list[T]:
    """The spans are dealt in turn, so that the result's bits do not depend on which thread is quicker.

    This thread reads them, since a user's stream may be bound to it.
    """
    n_lanes = threads + (threads > 1)  # or a core would idle whenever the reader slows one lane
    queues = [SimpleQueue[Span | None]() for _ in range(n_lanes)]
    lanes, room = list[Future[T]](), threading.Semaphore(SPANS_FOR_EACH_THREAD * threads)

    def blocks_in(queue: SimpleQueue[Span | None]) -> Iterator[RowBlock]:
        while span := queue.get():
            yield from span
            room.release()

    with one_blas_thread, ThreadPoolExecutor(n_lanes) as pool:
        try:
            for span, queue in zip(spans, itertools.cycle(queues)):
                room.acquire()
                if any(lane.done() for lane in lanes):  # it has failed
                    break
                queue.put(span)
                if len(lanes) < n_lanes:
                    lanes.append(pool.submit(reduce, blocks_in(queue)))
                    lanes[-1].add_done_callback(lambda _: room.release())
        finally:
            for queue in queues:
                queue.put(None)
    return [lane.result() for lane in lanes]
