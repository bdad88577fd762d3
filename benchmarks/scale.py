"""More rows, more chunks, more processes and other hardware."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import dask
import dask.array as da
import numpy as np
import zarr
from distributed import Client
from threadpoolctl import threadpool_limits

import dask_lda
from benchmarks.data import GiB, Shape, scratch, store
from benchmarks.floors import CORES
from benchmarks.harness import OURS, Bench, Row, duration, in_new_process, peak_memory, timed
from benchmarks.stores import EMBEDDINGS, WORKLOADS, eigenvalues
from dask_lda.core.devices import array_library
from dask_lda.engine.local_cluster import local_cluster


@contextmanager
def cluster(n_workers: int = CORES) -> Iterator[Any]:
    with local_cluster(n_workers) as workers, Client(workers, set_as_default=False) as client:
        yield client


def on(scheduler: Any, *data: Any, **options: Any) -> Any:
    with dask.config.set(scheduler=scheduler):
        return eigenvalues(*data, **options)


def processes(bench: Bench) -> Iterator[Row]:
    for name in ("embeddings", "small chunks", "many classes")[: 3 if bench.scale >= 0.1 else 1]:
        with store(bench, WORKLOADS[name].scaled(bench)) as path, cluster() as client:
            schedulers = {"threads": "threads", "cluster": client}
            times = bench.times({key: lambda s=s, path=path: on(s, path) for key, s in schedulers.items()})
        ratio = times["cluster"] / times["threads"]
        yield Row(
            f"Fit on a cluster of processes: {name}", duration(times["cluster"]), f"{ratio:.2f} × threads"
        )


def fit_on_two_threads(path: str) -> float:
    with dask.config.set(num_workers=2):
        dask_lda.LinearDiscriminantAnalysis().fit(*Shape(8, 3).draw(100))
        return timed(lambda: eigenvalues(path))


def rows(bench: Bench) -> Iterator[Row]:
    runs = []
    for size in (1, 10):
        with store(bench, EMBEDDINGS.scaled(bench), size * GiB) as path:
            runs.append(min(in_new_process(fit_on_two_threads, str(path)) for _ in range(bench.repeat)))
    (short, small), (long, large) = runs
    against = f"{long / short:.1f} × the time of 1 GiB, which peaks at {small / 2**20:.0f} MiB"
    yield Row("Fit 10 GiB of embeddings on 2 threads", f"{duration(long)}, {large / 2**20:.0f} MiB", against)


def submit(path: str, address: str) -> float:
    """The time until a scheduler with no workers holds the graph of a fit, which then waits for ever."""
    client, model = Client(address), dask_lda.LinearDiscriminantAnalysis()
    start = time.perf_counter()
    threading.Thread(target=model.fit, args=(path,), daemon=True).start()
    while not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)):
        time.sleep(0.05)
    seconds = time.perf_counter() - start
    logging.disable()
    threading.excepthook = lambda error: None  # the fit is cancelled when this process ends
    return seconds


def graph(bench: Bench) -> Iterator[Row]:
    n_rows, chunk_rows = bench.rows(10**6) * 10_000, 10_000
    with scratch(bench, "huge.zarr") as path, cluster(n_workers=0) as client:
        group = zarr.open_group(path)
        group.create_array("X", shape=(n_rows, 256), chunks=(chunk_rows, 256), dtype="f4")
        group.create_array("y", shape=(n_rows,), chunks=(chunk_rows,), dtype="i4")
        seconds, peak = in_new_process(submit, str(path), client.scheduler.address)
    yield Row(
        "Build and submit a fit of 10 TB in a million chunks", f"{duration(seconds)}, {peak / 1e6:.0f} MB"
    )


def generated_rows(labels: Any, means: Any, block_id: tuple[int, ...]) -> Any:
    """Independent noise, uniform on the 256 values of a byte, about each class's mean."""
    noise = np.random.SFC64(block_id[0]).random_raw(labels.size * means.shape[1] // 8).view("i1")
    values = means.take(labels[:, 0], axis=0)
    values += noise.reshape(values.shape)
    return values


def terabyte(bench: Bench) -> Iterator[Row]:
    n_features, n_classes, block_rows = 64, 8, 2**18 if bench.scale >= 0.01 else 2**12
    n_rows = -(-bench.rows(10**12) // (4 * n_features * block_rows)) * block_rows
    means = np.random.default_rng(0).normal(1000, 30, (n_classes, n_features)).astype("f4")
    y = da.map_blocks(
        lambda: np.arange(block_rows, dtype="u4") % n_classes,
        chunks=((block_rows,) * (n_rows // block_rows),),
        dtype="u4",
    )
    X = da.map_blocks(generated_rows, y[:, None], means, chunks=(block_rows, n_features), meta=means[:0])
    known = np.linalg.eigvalsh(np.cov(means.T, ddof=0, dtype=float))[::-1] / ((256**2 - 1) / 12)
    with cluster() as client:
        start = time.perf_counter()
        found = on(client, X, y)
        seconds, peaks = time.perf_counter() - start, client.run(peak_memory).values()
    error = np.abs(found - known[: len(found)]).max() / known[0]
    assert error < 1e-5 + 10 / n_rows**0.5, error
    yield Row(
        f"Fit {X.nbytes / 1e12:.2f} TB generated on a cluster, {n_features} features",
        f"{seconds:.0f} s, {max(peaks) / 2**20:.0f} MiB a worker",
        f"eigenvalues within {error:.0e} of the known model",
    )


def cores(bench: Bench) -> Iterator[Row]:
    def with_threads(count: int) -> Any:
        with dask.config.set(num_workers=count), threadpool_limits(count):
            return eigenvalues(path)

    with store(bench, EMBEDDINGS.scaled(bench), max(1, CORES // 4) * GiB) as path:
        yield bench.race(
            f"Fit embeddings on {CORES} cores",
            {OURS: lambda: with_threads(CORES), "1 core": lambda: with_threads(1)},
        )


def gpu(bench: Bench) -> Iterator[Row]:
    work = "Fit from zarr on a GPU, 4,096 features"
    try:
        array_library("cuda")
    except dask_lda.InputError:
        yield Row(work, "not run: needs a GPU")
        return
    with store(bench, Shape(4096, 100, 8192).scaled(bench), 8 * GiB) as path:
        yield bench.race(
            work,
            {f"{CORES} cores": lambda: eigenvalues(path), OURS: lambda: eigenvalues(path, device="cuda")},
        )
