import errno
import itertools

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import dask_lda
from dask_lda import DamagedStoreError, Input, InputError, LinearDiscriminantAnalysis, OutputConflictError
from dask_lda.core.row_selection import RowOptions
from dask_lda.engine.reduce import reduce_source
from dask_lda.sources.base import Request
from dask_lda.sources.opening import open_source
from tests.sources.support import fit, frame_of, watch_row_groups
from tests.support import assert_same_model, blobs, run_json


@pytest.fixture
def frame(data):
    return frame_of(*data)


@pytest.fixture
def folder(frame, tmp_path):
    (tmp_path / "table").mkdir()
    (tmp_path / "table/_SUCCESS").touch()
    for number in (1, 2, 10):
        start = {1: 0, 2: 200, 10: 400}[number]
        frame[start : start + 200].to_parquet(tmp_path / f"table/part-{number}.parquet", row_group_size=70)
    return tmp_path / "table"


def write(path, **columns):
    pq.write_table(pa.table(columns), path / "a.parquet")
    return path / "a.parquet"


def test_a_checkpointed_fit_reads_only_new_files(folder, frame, tmp_path, monkeypatch):
    def refit():
        reads.clear()
        return LinearDiscriminantAnalysis().fit(folder, "y", checkpoint=tmp_path / "kept")

    reads = watch_row_groups(monkeypatch)
    refit()
    assert list(reads.values()) == [3, 3, 3]
    assert_same_model(refit(), fit(frame, "y"))
    assert not reads
    frame[:90].to_parquet(folder / "part-0.parquet")  # before the others, so that all their rows move
    assert_same_model(refit(), fit(pd.concat([frame, frame[:90]]), "y"))
    assert set(reads) == {"part-0.parquet"}
    frame[:200].assign(f0=1.0).to_parquet(folder / "part-2.parquet")
    refit()
    assert set(reads) == {"part-2.parquet"}


def test_an_appended_projection_reads_only_new_files(folder, frame, tmp_path, monkeypatch):
    model, reads = fit(frame, "y"), watch_row_groups(monkeypatch)

    def project(*frames):
        reads.clear()
        dask_lda.to_zarr(model.transform(folder), tmp_path / "out", append=True)
        assert_allclose(xr.open_zarr(tmp_path / "out").scores, model.transform(pd.concat(frames)), atol=1e-12)
        return set(reads)

    project(frame)
    assert project(frame) == set()
    frame[:200].to_parquet(folder / "part-11.parquet")
    assert project(frame, frame[:200]) == {"part-11.parquet"}
    frame[400:].to_parquet(folder / "part-0.parquet")
    with pytest.raises(OutputConflictError, match="added before others"):
        project(frame[400:], frame, frame[:200])


class Collect:
    def reduce(self, blocks):
        return [pair for block in blocks for pair in zip(block.row_numbers, block.groups, strict=True)]

    def merge(self, parts):
        return [*itertools.chain(*parts)]

    def memory(self, n_rows):
        return 0


@pytest.mark.parametrize("name", ["a.parquet", "a.csv"])
def test_numbered_rows_have_their_true_positions(name, frame, tmp_path, small_spans, monkeypatch):
    monkeypatch.setattr("dask_lda.sources.csv.PIECE_BYTES", 9000)
    frame = frame.assign(row=np.arange(600))
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=70)
    frame.to_csv(tmp_path / "a.csv")
    request = Request(("y", None, "row"), RowOptions(ignore_label=2))
    pairs = reduce_source(open_source(tmp_path / name, request).numbered(), Collect(), "rows")
    assert pairs == [(row, row) for row in frame.row[frame.y != 2]]


@pytest.mark.parametrize("names", [[0, 1, 2, 10], [True, False] * 2, ["007", "7", "NA", "a b/c"]])
def test_partition_keys_as_labels(names, frame, tmp_path):
    frame["y"] = np.array(names)[frame.y]
    frame.to_parquet(tmp_path / "table", partition_cols=["y"])
    assert_same_model(fit(tmp_path / "table", "y"), fit(frame, "y"))


@pytest.mark.parametrize("kind", [pa.list_(pa.float32()), pa.list_(pa.float32(), 6)])
def test_a_list_column_stays_float32(kind, data, tmp_path):
    X, y = data[0].astype("f4"), data[1]
    path = write(tmp_path, id=np.arange(600).astype(str), vector=pa.array(list(X), kind), y=y)
    model = fit(Input(path, exclude="id"), "y")
    assert_same_model(model, fit(X, y))
    assert model.transform(path).dtype == "f4"
    assert_allclose(model.transform(path), model.transform(X), atol=1e-5)


def test_null_and_ragged_lists(data, tmp_path):
    X, y = data
    path = write(tmp_path, vector=[None, *X[1:]], y=y)
    assert_same_model(fit(path, "y", missing="drop"), fit(X[1:], y[1:]))
    with pytest.raises(InputError, match=r"row 599 has 2 values in 'vector', but other rows have 6"):
        fit(write(tmp_path, vector=[*X[:-1], X[0, :2]], y=y), "y")


def test_null_labels_leave_the_classes_integers(data, tmp_path):
    X, y = data
    model = fit(write(tmp_path, a=X[:, 0], y=[None, *y[1:]]), "y", missing="drop")
    assert (model.classes_.dtype.kind, model.statistics_.left_out) == ("i", {"missing_label": 1})


def test_the_index_of_a_frame_is_no_feature_and_names_set_the_order(frame, tmp_path):
    frame = frame.sample(frac=1, random_state=0)
    frame.iloc[:, ::-1].to_parquet(tmp_path / "a.parquet")
    assert fit(tmp_path / "a.parquet", "y").n_features_in_ == 6
    model = fit(frame, "y")
    for features in (None, list(frame)[-2::-1]):
        assert_array_equal(model.predict(Input(tmp_path / "a.parquet", features)), model.predict(frame))


def test_a_read_that_fails_midway_is_retried(tmp_path, monkeypatch):
    frame, calls, iter_batches = frame_of(*blobs(4000)), itertools.count(), pq.ParquetFile.iter_batches

    def unsteady(*arguments, **options):
        for batch in iter_batches(*arguments, **options):
            if next(calls) == 2:
                raise OSError(errno.EIO, "Input/output error")
            yield batch

    frame.to_parquet(tmp_path / "a.parquet")
    monkeypatch.setattr("dask_lda.sources.tables.pieces.BATCH_BYTES", 1)
    monkeypatch.setattr(pq.ParquetFile, "iter_batches", unsteady)
    assert_same_model(fit(tmp_path / "a.parquet", "y"), fit(frame, "y"))
    assert next(calls) == 3 + 4


def test_bad_folders(folder, frame):
    with pytest.raises(InputError, match=r"no column 'label'.*'f0'"):
        fit(folder, "label")
    with pytest.raises(InputError, match="has 600 rows but labels has 599"):
        fit(folder, frame.y[1:])
    frame.drop(columns="f3").to_parquet(folder / "part-3.parquet")
    with pytest.raises(InputError, match=r"part-3.parquet has no column 'f3'"):
        fit(folder, "y")
    frame.assign(f3="a").to_parquet(folder / "part-3.parquet")
    with pytest.raises(InputError, match=r"column 'f3' has type (large_)?string"):
        fit(folder, "y")
    (folder / "part-3.parquet").write_bytes((folder / "part-2.parquet").read_bytes()[:-9])
    with pytest.raises(DamagedStoreError, match=r"part-3.parquet is damaged"):
        fit(folder, "y")
    (folder / "_delta_log").mkdir()
    (folder / "_delta_log/0.json").touch()
    with pytest.raises(InputError, match="Delta"):
        fit(folder, "y")


def test_info(folder):
    facts = run_json("info", folder)
    assert (facts["rows"], facts["files"], facts["row_groups"], facts["columns"]["y"]) == (600, 3, 9, "int64")


@pytest.mark.parametrize(
    "name",
    [
        "b.parquet.gzip",
        "part-00001.c000",
        "000000_0",
        "export.bin",
        "b.dat",
        "licence_plates.parquet",
        "linked",
    ],
)
def test_every_parquet_file_of_a_folder_counts(name, folder, frame, tmp_path):
    (folder / "README").write_text("Three parts.")
    (folder / "export.log").write_text("done")
    (folder / "sub_$folder$").touch()
    if name == "linked":
        (tmp_path / "elsewhere").mkdir()
        (folder / name).symlink_to(tmp_path / "elsewhere")
        name += "/a.parquet"
    frame.to_parquet(folder / name)
    assert fit(folder, "y").statistics_.n_rows == 1200


@pytest.mark.parametrize(
    ("log", "part"),
    [
        ("_delta_log/0.json", "year=1/day=2"),
        ("metadata/v1.metadata.json", "data/day=2"),
        (".hoodie/hoodie.properties", "day=2"),
    ],
)
def test_no_part_of_a_versioned_table_is_read(log, part, frame, tmp_path):
    for path in (tmp_path / "lake" / log, tmp_path / "lake" / part / "a.parquet", tmp_path / "view/link"):
        path.parent.mkdir(parents=True)
    (tmp_path / "lake" / log).touch()
    frame.to_parquet(tmp_path / "lake" / part / "a.parquet")
    (tmp_path / "view/link").symlink_to(tmp_path / "lake" / part)
    for given in ("lake", f"lake/{part}", "view", "lake/**/*.parquet", f"lake/{part}/*"):
        with pytest.raises(InputError, match="Delta, Iceberg or Hudi"):
            fit(tmp_path / given, "y")


def test_a_partition_in_object_storage_is_read_unless_its_table_is_versioned(bucket, frame):
    frame.to_parquet(f"{bucket.url}/data/day=1/000000_0", storage_options=bucket.options)
    partition = Input(f"{bucket.url}/data/day=1", storage_options=bucket.options)
    assert_same_model(fit(partition, "y"), fit(frame, "y"))
    frame[:1].to_json(f"{bucket.url}/data/_delta_log/0.json", storage_options=bucket.options)
    with pytest.raises(InputError, match="Delta"):
        fit(partition, "y")


@pytest.mark.parametrize(
    ("pattern", "n_rows"),
    [("table/part-?.parquet", 400), ("table/*", 600), ("**/part-1*", 400), ("t*/", 600), ("[ab].csv", 600)],
)
def test_a_pattern_gives_the_files_that_match(pattern, n_rows, folder, frame, tmp_path, monkeypatch):
    frame.to_csv(tmp_path / "a.csv", index=False)
    monkeypatch.chdir(tmp_path)
    for path in (pattern, f"{tmp_path}/{pattern}"):
        assert fit(path, "y").statistics_.n_rows == n_rows


def test_a_pattern_keeps_partition_keys_and_guards_its_files(frame, tmp_path):
    frame.to_parquet(tmp_path, partition_cols=["y"])
    model = fit(tmp_path / "y=[12]", "y")
    assert_same_model(model, fit(frame[frame.y.isin([1, 2])], "y"))
    scores = model.transform(tmp_path / "y=[12]")
    dask_lda.to_table(scores, tmp_path / "scores.parquet")
    with pytest.raises(OutputConflictError):
        dask_lda.to_table(scores, next((tmp_path / "y=2").iterdir()), overwrite=True)


def test_what_is_no_table_is_called_what_it_is(folder, data, tmp_path):
    with pytest.raises(InputError, match=r"no file matches the pattern .*/\*\.pq"):
        fit(folder / "*.pq", "y")
    (tmp_path / "shards").mkdir()
    (tmp_path / "shards/0.pkl").write_bytes(b"x")
    with pytest.raises(InputError, match=r"neither a zarr store nor a table.*0\.pkl"):
        fit(tmp_path / "shards", data[1])
    for number in range(4):
        frame_of(*data).to_csv(folder / f"{number}.csv", index=False)
    with pytest.raises(InputError, match="several formats"):
        fit(folder, "y")
    assert fit(Input(folder, format="csv"), "y").statistics_.n_rows == 2400
    for name in ("a.csv", "b.csv", "c.xlsx"):
        (tmp_path / "shards" / name).write_text("a,y")
    with pytest.raises(InputError, match="several formats"):
        fit(tmp_path / "shards", "y")


@pytest.mark.parametrize("writer", ["parquet", "csv"])
def test_a_file_that_is_rewritten_is_not_read_by_its_old_layout(writer, frame, tmp_path):
    path = tmp_path / f"a.{writer}"
    getattr(frame, f"to_{writer}")(path)
    scores = fit(frame, "y").transform(path)
    getattr(frame.iloc[:, ::-1], f"to_{writer}")(path)
    with pytest.raises(dask_lda.TransientError, match="changed"):
        scores.compute()


def test_labels_are_matched_with_a_stored_index(frame, tmp_path):
    frame.index = [f"item {number}" for number in range(600)]
    frame.drop(columns="y").to_parquet(path := tmp_path / "a.parquet")
    assert_same_model(fit(path, frame.y), fit(frame, "y"))
    for labels in (frame.y[::-1], frame.y[::-1].to_xarray()):
        with pytest.raises(InputError, match="in another order"):
            fit(path, labels)


@pytest.mark.parametrize(("kind", "first"), [(pa.decimal128(38, 0), 0), (pa.binary(), "0")])
def test_decimal_and_binary_labels(kind, first, data, tmp_path):
    labels = pa.array(data[1]).cast(pa.string()).cast(kind)
    path = write(tmp_path, **{"v.norm": data[0][:, 0] ** 2}, v=list(data[0]), y=labels)
    model = fit(Input(path, "v"), "y")
    assert (model.classes_.tolist()[0], model.n_features_in_) == (first, 6)


@pytest.mark.parametrize("writer", ["parquet", "csv"])
def test_links_to_siblings_and_backups_add_no_rows(writer, frame, tmp_path):
    (tmp_path / "day=2").mkdir()
    for ending in ("", ".bak", ".tmp", "~"):
        getattr(frame, f"to_{writer}")(tmp_path / f"day=2/p.{writer}{ending}")
    (tmp_path / "current").symlink_to("day=2")
    (tmp_path / f"a.{writer}").symlink_to(f"day=2/p.{writer}")
    assert fit(tmp_path, "y").statistics_.n_rows == 600


def test_partition_keys_of_csv_parts_are_explained(frame, tmp_path):
    (tmp_path / "k=0").mkdir()
    frame.to_csv(tmp_path / "k=0/p.csv")
    with pytest.raises(InputError, match=r"no column 'k'.*only in Parquet"):
        fit(tmp_path, "k")
