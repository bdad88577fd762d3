"""Run a graph on whichever scheduler is current."""

import sys
import time
import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import dask
import dask.array as da
import dask.local
import dask.threaded
from dask.base import get_scheduler
from dask.highlevelgraph import HighLevelGraph
from dask.system import CPU_COUNT
from dask.task_spec import Task, TaskRef

from dask_lda.engine.progress import progress_bar
from dask_lda.engine.threads import one_blas_thread, stoppable_pool
from dask_lda.errors import TransientError

CLUSTER_ATTEMPTS = 5
STRAGGLER_SECONDS = 10


def fresh_name(prefix: str) -> str:
    """Dask would take an equal name for an equal result, though the store may have changed."""
    return f"{prefix}-{uuid.uuid4().hex}"


@dataclass(frozen=True)
class Scheduler:
    """`get` is None for this package's own threads. `memory` is one thread's share on a cluster."""

    threads: int
    get: Any = None
    client: Any = None
    memory: int | None = None

    @classmethod
    def current(cls, local: bool = False) -> "Scheduler":
        """With `local`, stay in this process even if there is a cluster."""
        get = get_scheduler() if "distributed" in sys.modules or dask.config.get("scheduler", None) else None
        threads = dask.config.get("num_workers", None) or CPU_COUNT
        if get is dask.local.get_sync:
            return cls(1, get)
        if local or get is None or get is dask.threaded.get:
            return cls(threads)
        client: Any = getattr(get, "__self__", None)
        if not hasattr(client, "scheduler_info"):
            return cls(threads, get)
        try:
            workers = client.scheduler_info(n_workers=-1)["workers"].values()
        except OSError as error:
            raise _cluster_lost(error) from None
        shares = [
            worker["memory_limit"] // worker["nthreads"] for worker in workers if worker["memory_limit"]
        ]
        # A cluster that is still starting has no threads yet, and an adaptive one grows with the tasks.
        return cls(
            sum(worker["nthreads"] for worker in workers) or 64, get, client, min(shares, default=None)
        )

    def run(
        self,
        layer: Mapping[Any, Any],
        outputs: Sequence[Any],
        dependencies: Sequence[Any],
        steps: Sequence[Any],
        title: str,
    ) -> list[Any]:
        """Compute the keys `outputs`. The progress bar counts the keys `steps`."""
        name = fresh_name("done")
        bar = progress_bar(title, len(steps))
        # Waiting on the steps themselves would keep all their results in memory.
        marks = {
            (name, i): Task((name, i), _nothing, TaskRef(key))
            for i, key in enumerate(steps if bar is not None else ())
        }
        graph: Any = {**layer, **marks}
        keys = [*outputs, *marks]
        if dependencies:
            graph = da.optimize(HighLevelGraph.from_collections(name, graph, dependencies), keys)
        with bar if bar is not None else nullcontext():
            if self.client is not None:
                return self._on_cluster(graph, keys, len(outputs), bar)
            with one_blas_thread if len(steps) > 1 and self.threads > 1 else nullcontext():
                return self._here(graph, keys, marks, bar)[: len(outputs)]

    def _here(self, graph: Any, keys: list[Any], marks: Mapping[Any, Any], bar: Any) -> list[Any]:
        def count(key: Any, *state: Any) -> None:
            if key in marks:
                bar.update()

        watch = {"callbacks": [(None, None, None, count, None)]} if marks else {}
        if self.get is not None:
            return list(self.get(graph, keys, **watch))
        with stoppable_pool(self.threads) as pool:
            return list(dask.threaded.get(graph, keys, pool=pool, **watch))

    def _on_cluster(self, graph: Any, keys: list[Any], n_outputs: int, bar: Any) -> list[Any]:
        from distributed import KilledWorker

        for _ in range(CLUSTER_ATTEMPTS):
            try:
                return self._attempt(graph, keys, n_outputs, bar)
            except KilledWorker as error:  # a task was unlucky enough to be on several workers as they died
                killed = error
            except (OSError, CancelledError) as error:
                if self.client.status == "running" and type(error).__name__ not in (
                    "CommClosedError",
                    "FutureCancelledError",
                ):
                    raise
                raise _cluster_lost(error) from None
        raise TransientError(f"workers kept dying, most likely for lack of memory: {killed}")

    def _attempt(self, graph: Any, keys: list[Any], n_outputs: int, bar: Any) -> list[Any]:
        from distributed import as_completed

        futures = self.client.get(graph, keys, sync=False)
        try:
            if bar is not None:
                bar.reset()
                for future in as_completed(futures[n_outputs:], loop=self.client.loop):
                    if future.status != "finished":
                        future.result()
                    bar.update()
            return list(self.client.gather(futures[:n_outputs]))
        except BaseException:
            if self.client.status == "running":
                with suppress(OSError, CancelledError):
                    self._stop(futures)
            raise

    def _stop(self, futures: list[Any]) -> None:
        """Cancel, and give running tasks time to end, so that none writes after the caller has tidied up."""
        self.client.cancel(futures)
        deadline = time.monotonic() + STRAGGLER_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.05)
            if True not in self.client.run(_runs_cancelled_tasks, on_error="ignore").values():
                return


def _runs_cancelled_tasks(dask_worker: Any) -> bool:
    return any(task.state == "cancelled" for task in dask_worker.state.executing)


def _nothing(result: object) -> None:
    return None


def _cluster_lost(error: BaseException) -> TransientError:
    return TransientError(f"lost the connection to the Dask scheduler, or it cancelled the work: {error}")
