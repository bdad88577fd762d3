"""Run a graph on whichever scheduler is current."""

import sys
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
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

from dask_lda.engine.fusing import fuse_into
from dask_lda.engine.progress import progress_bar
from dask_lda.engine.threads import one_blas_thread, stoppable_pool
from dask_lda.errors import TransientError

CLUSTER_ATTEMPTS = 5
STRAGGLER_SECONDS = 5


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
        if client.status not in ("running", "newly-created"):
            raise _cluster_lost()
        try:
            workers = client.scheduler_info(n_workers=-1)["workers"].values()
        except OSError:
            raise _cluster_lost() from None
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
        """Compute the keys `outputs`, and also the keys `steps`, which the progress bar counts."""
        name = fresh_name("done")
        bar = progress_bar(title, len(steps))
        graph: Any = dict(layer)
        watched = list(steps) if bar is not None or not outputs else []
        if outputs and watched:  # waiting on the steps themselves would keep all their results in memory
            watched = [(name, number) for number in range(len(steps))]
            graph |= {
                mark: Task(mark, _nothing, TaskRef(step)) for mark, step in zip(watched, steps, strict=True)
            }
        if dependencies:
            graph = da.optimize(
                HighLevelGraph.from_collections(name, graph, dependencies), [*outputs, *watched]
            )
            if self.client is not None and len(steps) >= 4 * self.threads:  # enough to keep all busy
                graph = fuse_into(graph, steps, [*outputs, *watched])
        pending = dict.fromkeys(watched)

        def finished(key: Any, *state: Any) -> None:
            if key in pending:
                del pending[key]
                if bar is not None:
                    bar.update()

        with bar if bar is not None else nullcontext():
            if self.client is not None:
                return self._on_cluster(graph, outputs, pending, finished)
            watch = {"callbacks": [(None, None, None, finished, None)]} if bar is not None else {}
            with one_blas_thread if len(steps) > 1 and self.threads > 1 else nullcontext():
                return self._here(graph, [*outputs, *watched], watch)[: len(outputs)]

    def _here(self, graph: Any, keys: list[Any], watch: Mapping[str, Any]) -> list[Any]:
        if self.get is not None:
            return list(self.get(graph, keys, **watch))
        with stoppable_pool(self.threads) as pool:
            return list(dask.threaded.get(graph, keys, pool=pool, **watch))

    def _on_cluster(
        self, graph: Any, outputs: Sequence[Any], pending: Iterable[Any], finished: Callable[[Any], None]
    ) -> list[Any]:
        from distributed import KilledWorker
        from distributed.comm.core import CommClosedError
        from distributed.scheduler import NoWorkerError

        for _ in range(CLUSTER_ATTEMPTS):
            try:
                return self._attempt(graph, outputs, list(pending), finished)
            except KilledWorker as error:  # a task was unlucky enough to be on several workers as they died
                killed = error
            except NoWorkerError:
                raise TransientError("the cluster had no workers for too long. Start some.") from None
            except Exception as error:
                if self.client.status != "running" or isinstance(error, CommClosedError | CancelledError):
                    raise _cluster_lost() from error
                raise
        raise TransientError(f"workers kept dying, most likely for lack of memory: {killed}")

    def _attempt(
        self, graph: Any, outputs: Sequence[Any], watched: list[Any], finished: Callable[[Any], None]
    ) -> list[Any]:
        from distributed import as_completed

        futures = self.client.get(graph, [*outputs, *watched], sync=False)
        try:
            for future in as_completed(futures[len(outputs) :], loop=self.client.loop):
                if future.status != "finished":
                    future.result()
                finished(future.key)
                future.release()  # or the step would run again when the worker that ran it dies
            return list(self.client.gather(futures[: len(outputs)]))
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


def _cluster_lost() -> TransientError:
    return TransientError(
        "lost the connection to the Dask scheduler, or it cancelled the work. Run again once it is back."
    )
