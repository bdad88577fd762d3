"""Keep tasks from fighting over cores, and let a failure stop the others."""

import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import scipy.linalg  # noqa: F401 - SciPy has a BLAS of its own, which must be loaded to be found
from threadpoolctl import ThreadpoolController

from dask_lda.core.rows import RowBlock

_this_thread = threading.local()
_blas = ThreadpoolController().select(user_api="blas")


class _OneBlasThread:
    """A limit that holds from the first entry to the last exit.

    The limit is process-wide, so threadpoolctl's own contexts restore the wrong value if they overlap.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._limit: Any = None

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limit = _blas.limit(limits=1)
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limit.restore_original_limits()


one_blas_thread = _OneBlasThread()


@contextmanager
def stoppable_pool(n_threads: int) -> Iterator[ThreadPoolExecutor]:
    """Threads that have all stopped when the context ends: after an error, at their next block."""
    stop = threading.Event()
    pool = ThreadPoolExecutor(n_threads, "dask-lda", setattr, (_this_thread, "stop", stop))
    try:
        yield pool
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)


@dataclass(frozen=True)
class Stoppable:
    blocks: Iterable[RowBlock]

    def __iter__(self) -> Iterator[RowBlock]:
        stop = getattr(_this_thread, "stop", None)

        def checked(block: RowBlock) -> RowBlock:
            if stop is not None and stop.is_set():
                raise CancelledError
            return block

        return map(checked, self.blocks)
