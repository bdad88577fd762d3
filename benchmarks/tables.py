"""Fits from the stores and libraries that embeddings live in, and from chosen and joined rows."""

import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import dask.dataframe as dd
import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.feather
import pyarrow.parquet as pq

from benchmarks import floors
from benchmarks.data import scratch
from benchmarks.harness import FLOOR, OURS, Bench, Row, duration, in_new_process
from benchmarks.real import Repeated
from dask_lda import Input, class_statistics

DAYS, GROUP_ROWS = 80, 8192
NO_PROGRESS = "SET enable_progress_bar = false"
COLUMNS = ["vector", "label"]


def _write_parquet(path: Path, days: list[pa.Table]) -> None:
    for number, rows in enumerate(days):
        (partition := path / f"day={number}").mkdir(parents=True)
        pq.write_table(rows, partition / "0.parquet", GROUP_ROWS, use_dictionary=False)


def _write_arrow(path: Path, days: list[pa.Table]) -> None:
    path.mkdir()
    for number, rows in enumerate(days):
        pa.feather.write_feather(rows, path / f"{number}.arrow", "uncompressed", chunksize=GROUP_ROWS)


def _write_delta(path: Path, days: list[pa.Table]) -> None:
    deltalake = import_module("deltalake")
    settings = deltalake.WriterProperties(max_row_group_size=GROUP_ROWS)
    deltalake.write_deltalake(path, pa.concat_tables(days), writer_properties=settings)


def _write_lance(path: Path, days: list[pa.Table]) -> None:
    import_module("lance").write_dataset(pa.concat_tables(days), path)


def _write_hugging_face(path: Path, days: list[pa.Table]) -> None:
    datasets = import_module("datasets")
    datasets.disable_progress_bars()
    datasets.Dataset(pa.concat_tables(days), fingerprint="benchmark").save_to_disk(path)


def _matrices(batches: Iterable[Any]) -> None:
    for batch in batches:
        chunks = getattr(batch["vector"], "chunks", [batch["vector"]])
        (chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)).flatten().to_numpy()


def _stack(frame: Any) -> int:
    return len(np.stack(frame.vector))


class Form(NamedTuple):
    """How a store is written, how a user opens it, and how its library reads that into NumPy."""

    library: str
    write: Callable[[Path, list[pa.Table]], None]
    open: Callable[[Any, Path], Any]
    read: Callable[[Any], object]

    def opened(self, path: Path) -> Any:
        return self.open(import_module(self.library), path)


FORMS = {
    "a pyarrow data set": Form(
        "pyarrow",
        _write_parquet,
        lambda _, path: pa.dataset.dataset(path, partitioning="hive"),
        lambda data: _matrices(data.to_batches(COLUMNS)),
    ),
    "a stream": Form(
        "pyarrow",
        _write_parquet,
        lambda _, path: pa.dataset.dataset(path).scanner(COLUMNS).to_reader(),
        _matrices,
    ),
    "a lazy Polars frame": Form(
        "polars",
        _write_parquet,
        lambda polars, path: polars.scan_parquet(path),
        lambda frame: _matrices(part.to_arrow() for part in frame.select(COLUMNS).collect_batches()),
    ),
    "a DuckDB relation": Form(
        "duckdb",
        _write_parquet,
        lambda duckdb, path: duckdb.connect().execute(NO_PROGRESS).read_parquet(f"{path}/*/*"),
        lambda relation: _matrices(relation.select(*COLUMNS).to_arrow_reader(GROUP_ROWS)),
    ),
    "a Dask frame": Form(
        "dask",
        _write_parquet,
        lambda _, path: dd.read_parquet(path),
        lambda frame: frame[COLUMNS].map_partitions(_stack, meta=(None, int)).compute(),
    ),
    "Arrow files": Form(
        "pyarrow",
        _write_arrow,
        lambda _, path: path,
        lambda path: _matrices(pa.dataset.dataset(path, format="arrow").to_batches(COLUMNS)),
    ),
    "a Hugging Face data set": Form(
        "datasets",
        _write_hugging_face,
        lambda datasets, path: datasets.load_from_disk(path),
        lambda data: _matrices(data.select_columns(COLUMNS).with_format("arrow").iter(GROUP_ROWS)),
    ),
    "a Delta table": Form(
        "deltalake",
        _write_delta,
        lambda deltalake, path: deltalake.DeltaTable(path),
        lambda table: _matrices(table.to_pyarrow_dataset().to_batches(COLUMNS)),
    ),
    "a Lance data set": Form(
        "lance",
        _write_lance,
        lambda lance, path: lance.dataset(path),
        lambda data: _matrices(data.to_batches(COLUMNS, batch_size=GROUP_ROWS)),
    ),
}


def _means(source: Any, label: str = "label") -> Any:
    return class_statistics(source, label).means


def peak_of_a_fit(form: str, path: str) -> float:
    """In MiB, without the pages of mapped files, which are the system's cache."""
    found = []

    def watch() -> None:
        while True:
            found.append(int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]))
            time.sleep(0.01)

    threading.Thread(target=watch, daemon=True).start()
    _means(FORMS[form].opened(Path(path)))
    return max(found) / 1024


def tables(bench: Bench) -> Iterator[Row]:
    shape = Repeated.of("sentences", "f4")
    X, y = shape.draw(bench.rows(4 * GROUP_ROWS, 100))
    day = pa.table({"vector": pa.FixedSizeListArray.from_arrays(X.ravel(), X.shape[1]), "label": y})
    days = [day.append_column("id", pa.array(np.arange(len(y)) + number * len(y))) for number in range(DAYS)]
    tiles = [slice(start, start + GROUP_ROWS) for start in range(0, len(y), GROUP_ROWS)]

    def floor(read: Callable[[], object], n_days: int = DAYS) -> None:
        read()
        floors.on_all_cores(
            lambda tile: floors.multiply(X[tile], y[tile], shape.classes, "f4"), tiles * n_days
        )

    def race(name: str, form: Form, path: Path, tenth: Path) -> Row:
        contenders = {
            OURS: lambda: _means(form.opened(path)),
            FLOOR: partial(floor, lambda: form.read(form.opened(path))),
        }
        row = bench.race(f"Fit from {name}", contenders)
        small, large = (in_new_process(peak_of_a_fit, name, str(each))[0] for each in (tenth, path))
        return Row(row.work, row.ours, f"{row.against}; {large:.0f} MiB, and {small:.0f} MiB for a tenth")

    forms = {name: form for name, form in FORMS.items() if find_spec(form.library)}
    for write in dict.fromkeys(form.write for form in forms.values()):
        with scratch(bench, "all") as path, scratch(bench, "tenth") as tenth:
            write(path, days)
            write(tenth, days[: DAYS // 10])
            yield from (race(name, form, path, tenth) for name, form in forms.items() if form.write is write)
            if write is _write_parquet:
                yield from _chosen_rows(bench, path, pa.concat_tables(days))
    frame = pa.concat_tables(days[: DAYS // 4]).to_pandas()
    stacked = partial(floor, partial(_stack, frame), DAYS // 4)
    yield bench.race("Fit from a pandas list column", {OURS: partial(_means, frame), FLOOR: stacked})


def _chosen_rows(bench: Bench, path: Path, rows: pa.Table) -> Iterator[Row]:
    days = partial(Input, path, "vector")
    with scratch(bench, "labels") as folder:
        folder.mkdir()
        pq.write_table(rows.select(["id", "label"]).rename_columns(["id", "y"]), folder / "labels.parquet")
        fits = {
            "all": partial(_means, days()),
            "a tenth of the partitions": partial(_means, days(filters=[("day", "<", DAYS // 10)])),
            "Parquet with joined labels": partial(_means, days(join=folder, on="id"), "y"),
        }
        times = bench.times(fits)
    whole = times.pop("all")
    for work, seconds in times.items():
        yield Row(f"Fit from {work}", duration(seconds), f"{seconds / whole:.2f} × a plain fit")
