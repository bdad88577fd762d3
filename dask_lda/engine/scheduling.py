"""Run a graph on whichever scheduler is current, if its tasks fit in memory there."""

import logging
import math
import sys
import time
import uuid
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dask
import dask.threaded
from dask.base import get_scheduler
from dask.local import get_sync
from dask.optimization import cull
from dask.system import CPU_COUNT
from dask.task_spec import DataNode, GraphNode, Task
from dask.tokenize import normalize_token
from dask.typing import Graph, Key

from dask_lda.compat import as_tasks, runs_cancelled_tasks
from dask_lda.core.limits import ALWAYS_FITS, machine_memory, require_memory
from dask_lda.engine.fusing import bundle, fuse_into, must_stay_whole, with_dependencies
from dask_lda.engine.progress import progress_bar
from dask_lda.engine.threads import one_blas_thread, stoppable_pool
from dask_lda.errors import TransientError
from dask_lda.sources.base import Plan, Source, ahead

logger = logging.getLogger(__name__)

# A model or a joined table goes into its graph on purpose, since scattered data dies with its worker.
NO_SIZE_WARNING = {"distributed.admin.large-graph-warning-threshold": "1 PB"}
WAVE_BYTES = 2**25  # for each thread
CLUSTER_ATTEMPTS = 5
STRAGGLER_SECONDS = 5
MANY_THREADS = 100  # from here on, spans end about as often as a scheduler can hand them out


def fresh_name(prefix: str) -> str:
    """Dask would take an equal name for an equal result, though the store may have changed."""
    return f"{prefix}-{uuid.uuid4().hex}"


class _FreshGraph(dict[Key, Any]):
    """Dask would name a graph by hashing every task, which takes ten times as long as sending it."""


normalize_token.register(_FreshGraph, lambda graph: fresh_name("graph"))


@dataclass(frozen=True)
class Scheduler:
    """`get` is None for this package's own threads. `memory` is one thread's share on a cluster."""

    threads: int
    get: Callable[..., Any] | None = None
    client: Any = None  # distributed's Client, whose methods have no types
    memory: int | None = None

    @classmethod
    def current(cls, local: bool = False) -> "Scheduler":
        """With `local`, stay in this process even if there is a cluster."""
        get = get_scheduler() if "distributed" in sys.modules or dask.config.get("scheduler", None) else None
        threads = dask.config.get("num_workers", None) or CPU_COUNT
        if get is get_sync:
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
        layer: Mapping[Key, GraphNode],
        outputs: Sequence[Key],
        dependencies: Sequence[object],
        steps: Sequence[Key],
        title: str,
    ) -> list[Any]:
        """Compute the keys `steps`, which the progress bar counts, and any `outputs`, which need them all."""
        with progress_bar(title, len(steps)) as advance:
            watched = list(steps) if advance is not None or not outputs else []
            whole = self._whole_graph(dict(layer), dependencies, steps, [*outputs, *watched])
            pending = Counter(watched)  # how many steps each key stands for
            if self.client is not None and self.threads >= MANY_THREADS:
                whole, homes = bundle(whole, steps, outputs, self.threads, fresh_name("bundle"))
                pending = Counter(homes.get(step, step) for step in watched)

            def finished(key: Key, *state: object) -> None:
                if (n_steps := pending.pop(key, 0)) and advance is not None:
                    advance(n_steps)

            if self.client is not None:
                return self._on_cluster(whole, outputs, (), pending, finished)
            watch = {} if advance is None else {"callbacks": [(None, None, None, finished, None)]}
            # Asking for the steps beside the outputs would keep all their results in memory.
            return self._here(whole, list(outputs or steps), len(steps), **watch)[: len(outputs)]

    def stream(
        self, layer: Mapping[Key, Task], dependencies: Sequence[object], title: str, n_bytes: float = math.inf
    ) -> Generator[Any, None, None]:
        """The result of each task in turn. Memory does not grow with their number. Close it when done."""
        keys = list(layer)
        graph = self._whole_graph(dict(layer), dependencies, keys, keys)
        with progress_bar(title, len(keys)) as advance:
            for value in self._in_turn(graph, keys, n_bytes):
                yield value
                if advance is not None:
                    advance(1)

    def _in_turn(self, graph: Graph, keys: list[Key], n_bytes: float) -> Iterator[Any]:
        """In waves. Nothing is computed twice: what a later wave needs too, such as a mean, is held."""
        held: dict[Key, Any] = {}  # data nodes or futures
        if self.client is not None and must_stay_whole(graph):
            held, graph = dict(zip(keys, self._on_cluster(graph, (), keys), strict=True)), {}
        waiting = as_tasks(graph)
        users = Counter(key for node in waiting.values() for key in node.dependencies)
        shared = (waiting.get(key) for key, count in users.items() if count > 1)
        if self.get is None and len(keys) > self.threads and all(isinstance(n, DataNode) for n in shared):
            alone = partial(get_sync, callbacks=())  # or the threads would swap Dask's global ones among them
            with one_blas_thread:  # they need no waves, so the threads go on while the caller writes
                yield from ahead(lambda key: alone(cull(waiting, [key])[0], key), keys, self.threads, 1)
            return
        # Threads wait for each other at the end of a wave, so each takes several results of few bytes.
        size = self.threads * next((n for n in (8, 4, 2) if n * n_bytes <= WAVE_BYTES), 1)
        for start in range(0, len(keys), size):
            wave = keys[start : start + size]
            needed, part = list(wave), {}
            for key in needed:  # grows as it goes
                if key in waiting:
                    part[key] = waiting.pop(key)
                    users.subtract(part[key].dependencies)
                    needed += part[key].dependencies
                elif key in held:
                    part[key] = held.pop(key)
            later = [key for key in part if users[key] > 0]
            if self.client is None:
                values = self._here(part, [*wave, *later], len(wave))
                values[len(wave) :] = map(DataNode, later, values[len(wave) :])
            else:
                values = self._on_cluster(part, wave, later)
            held |= zip(later, values[len(wave) :], strict=True)
            yield from values[: len(wave)]

    def _whole_graph(
        self,
        layer: dict[Key, GraphNode],
        dependencies: Sequence[object],
        steps: Sequence[Key],
        wanted: list[Key],
    ) -> Graph:
        if not dependencies:
            return layer
        graph = with_dependencies(fresh_name("layer"), layer, dependencies, wanted)
        keeps_all_busy = len(steps) >= 4 * self.threads
        return fuse_into(graph, steps, wanted) if self.client is not None and keeps_all_busy else graph

    def _here(self, graph: Graph, keys: list[Key], n_steps: int, **watch: Any) -> list[Any]:
        with one_blas_thread if n_steps > 1 and self.threads > 1 else nullcontext():
            if self.get is not None:
                return list(self.get(graph, keys, **watch))
            with stoppable_pool(self.threads) as pool:
                return list(dask.threaded.get(graph, keys, pool=pool, **watch))

    def _on_cluster(
        self,
        graph: Graph,
        outputs: Sequence[Key],
        left_there: Sequence[Key] = (),
        pending: Iterable[Key] = (),
        finished: Callable[[Key], None] = lambda key: None,
    ) -> list[Any]:
        """The values of `outputs`, then futures of the keys `left_there`. `pending` shrinks as tasks end."""
        from distributed import KilledWorker, as_completed
        from distributed.comm.core import CommClosedError
        from distributed.scheduler import NoWorkerError

        wanted = [*outputs, *left_there]
        for attempt in range(1, CLUSTER_ATTEMPTS + 1):
            try:
                with _freeing_this_thread(), self._submitted(graph, [*wanted, *pending]) as futures:
                    for future in as_completed(futures[len(wanted) :], loop=self.client.loop):
                        if future.status != "finished":
                            future.result()
                        finished(future.key)
                        if future.key not in wanted:
                            future.release()  # or its result stays, and is made again if its worker dies
                    values = self.client.gather(futures[: len(outputs)])
                    return [*values, *futures[len(outputs) : len(wanted)]]
            except KilledWorker as error:  # a task was unlucky enough to be on several workers as they died
                killed = error
                logger.info(
                    "workers died under %s, in attempt %d of %d", error.task, attempt, CLUSTER_ATTEMPTS
                )
            except NoWorkerError:
                raise TransientError("the cluster had no workers for too long. Start some.") from None
            except Exception as error:
                if self.client.status != "running" or isinstance(error, CommClosedError | CancelledError):
                    raise _cluster_lost() from error
                raise
        raise TransientError(f"workers kept dying, most likely for lack of memory: {killed}")

    @contextmanager
    def _submitted(self, graph: Graph, keys: list[Key]) -> Iterator[list[Any]]:
        """Futures, which an error stops, so that none writes after the caller has tidied up."""
        graph = _FreshGraph(graph) if isinstance(graph, dict) else graph
        with dask.config.set(NO_SIZE_WARNING):
            futures = self.client.get(graph, keys, sync=False)
        try:
            yield futures
        except BaseException:
            if self.client.status == "running":
                with suppress(OSError, CancelledError):
                    self._stop(futures)
            raise

    def _stop(self, futures: list[Any]) -> None:
        self.client.cancel(futures)
        deadline = time.monotonic() + STRAGGLER_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.05)
            if True not in self.client.run(runs_cancelled_tasks, on_error="ignore").values():
                return


@dataclass(frozen=True, eq=False, repr=False)
class Pass:
    """A source cut into tasks: the plan that a dry run reports and the run follows.

    chunks : the tasks' sizes along each sample dimension: the spans', unless those had to be cut again
    working_bytes : what a task needs beside its blocks
    way_out : what makes `working_bytes` smaller
    """

    source: Source
    plan: Plan
    chunks: tuple[tuple[float, ...], ...]
    working_bytes: float
    way_out: str

    @property
    def n_tasks(self) -> int:
        return math.prod(map(len, self.chunks))

    @property
    def memory(self) -> int:
        """The bytes that one task needs."""
        return math.ceil(self.plan.block_bytes + self.working_bytes)

    def within_memory(self, scheduler: Scheduler) -> Scheduler:
        """Refuse a task that cannot fit, and run fewer at once if not all can."""
        if self.plan.block_bytes > self.working_bytes:
            what, way_out = "reading one row of chunks", "Rechunk the input to fewer rows in a chunk."
        else:
            what, way_out = f"a task on {self.source.n_features:,} features", self.way_out
        if scheduler.memory is not None:
            way_out += " Or give each worker thread more memory."
        require_memory(self.memory, what, way_out, scheduler.memory)
        if scheduler.client is None and self.memory > ALWAYS_FITS:
            return replace(scheduler, threads=min(scheduler.threads, machine_memory() // self.memory))
        return scheduler


def _freeing_this_thread() -> AbstractContextManager[object]:
    """A task that waits for other tasks must give up its place on the worker, or they may never start."""
    from distributed import get_worker, worker_client

    try:
        get_worker()
    except ValueError:
        return nullcontext()
    context: AbstractContextManager[object] = worker_client()
    return context


def _cluster_lost() -> TransientError:
    return TransientError(
        "lost the connection to the Dask scheduler, or it cancelled the work. Run again once it is back."
    )
