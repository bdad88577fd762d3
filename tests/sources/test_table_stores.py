"""Real embeddings in each store and library that holds them."""

import gc
import itertools
import json
import struct
import sys
import tempfile
import uuid
import weakref
import zlib
from collections import Counter
from functools import partial

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import zarr
from numpy.testing import assert_allclose

import dask_lda
from dask_lda import (
    DamagedStoreError,
    Input,
    InputError,
    LinearDiscriminantAnalysis,
    LinearDiscriminantAnalysisCV,
    class_statistics,
)
from dask_lda.core.kernel.accumulate import Accumulator
from dask_lda.sources.tables.source import TableSpan
from tests.sources.support import fit
from tests.support import assert_same_model, real_data


def table_of(X, y):
    vectors, rows = pa.FixedSizeListArray.from_arrays(X.ravel(), X.shape[1]), np.arange(len(y))
    return pa.table({"id": rows, "vector": vectors, "y": y, "day": rows // 200, "site": ["a b%"] * len(y)})


@pytest.fixture
def table(data):
    return table_of(*data)


@pytest.fixture(scope="module")
def sentences():
    rows = real_data("sentences.npz")
    return np.ascontiguousarray(rows["X"][:600, :24]), rows["y"][:600]


def held(form, table, tmp_path):
    pq.write_table(table, path := str(tmp_path / "a.parquet"), row_group_size=250)
    library = form.split()[0]
    if library in ("polars", "duckdb", "datasets", "deltalake", "lance"):
        library = pytest.importorskip(library)
    match form:
        case "polars":
            return library.read_parquet(path)
        case "polars lazy":
            return library.scan_parquet(path)
        case "duckdb":
            return library.connect().read_parquet(path)
        case "datasets":
            shuffled = np.random.default_rng(0).permutation(len(table))
            return library.Dataset(table.take(shuffled)).select(np.argsort(shuffled))
        case "datasets iterable":
            return library.Dataset(table).to_iterable_dataset()
        case "deltalake" | "deltalake object":
            library.write_deltalake(tmp_path / "store", table, partition_by=["site"])
            return library.DeltaTable(tmp_path / "store") if "object" in form else tmp_path / "store"
        case "lance" | "lance object":
            written = library.write_dataset(table, tmp_path / "store", max_rows_per_file=250)
            return written if "object" in form else tmp_path / "store"
        case "feather":
            pa.feather.write_feather(table, tmp_path / "a.feather", chunksize=250)
            return tmp_path / "a.feather"
        case "saved stream":
            with pa.ipc.new_stream(str(tmp_path / "a.arrow"), table.schema) as writer:
                writer.write_table(table, 250)
            return tmp_path / "a.arrow"
    return {
        "data set": lambda: pa.dataset.dataset(path),
        "filtered data set": lambda: pa.dataset.dataset(path).filter(pa.dataset.field("id") >= 0),
        "scanner": lambda: pa.dataset.dataset(path).scanner(),
        "reader": lambda: table.to_reader(250),
        "pandas": table.to_pandas,
        "pandas arrow": lambda: table.to_pandas(types_mapper=pd.ArrowDtype),
        "dask": lambda: dd.read_parquet(path, split_row_groups=True),
    }[form]()


FORMS = [
    *("polars", "polars lazy", "duckdb", "datasets", "datasets iterable", "feather", "saved stream"),
    *("deltalake", "deltalake object", "lance", "lance object", "data set", "filtered data set"),
    *("scanner", "reader", "pandas", "pandas arrow", "dask"),
]


@pytest.mark.parametrize("form", FORMS)
def test_the_one_list_column_is_the_features(form, sentences, tmp_path_factory):
    X, y = sentences

    def rows():
        return held(form, table_of(X, y), tmp_path_factory.mktemp("form"))

    model, expected = fit(rows(), "y"), fit(X, y)
    assert_same_model(model, expected, 1e-6)
    scores = np.asarray(model.transform(Input(rows(), filters="day != 1")))
    assert scores.dtype == np.float32
    assert_allclose(scores, np.delete(expected.transform(X), np.s_[200:400], 0), atol=1e-4)


@pytest.mark.parametrize(
    "form", ["duckdb", "feather", "deltalake object", "lance object", "data set", "dask"]
)
def test_on_a_cluster(form, table, data, tmp_path, client, small_spans):
    source = held(form, table.drop_columns("y"), tmp_path)
    rows = Input(source, join=table.select(["id", "y"]), on="id", newest={"day": 2})
    model = fit(rows, "y")
    assert_same_model(model, fit(data[0][200:], data[1][200:]))
    assert_allclose(np.asarray(model.transform(rows)), model.transform(data[0][200:]), atol=1e-9)


def test_numbers_alone_beside_a_list_column_are_features_too(table):
    table = table.append_column("price", pa.array(np.random.default_rng(0).random(600)))
    assert fit(table, "y").n_features_in_ == 6
    assert fit(table.select(["vector", "price", "y"]), "y").n_features_in_ == 7
    assert fit(Input(table, exclude=["id", "day", "site"]), "y").n_features_in_ == 7


@pytest.mark.parametrize("form", ["polars lazy", "feather", "pandas", "dask"])
@pytest.mark.parametrize("length", [5, 7])
def test_vectors_of_unequal_length(form, length, data, tmp_path):
    vectors = [np.zeros(length), *data[0][1:]]
    with pytest.raises(InputError, match=f"row 0 .*has {length} values in 'vector', but other rows have 6"):
        fit(held(form, pa.table({"vector": vectors, "y": data[1]}), tmp_path), "y")


def test_files_of_unequal_vectors(data, tmp_path):
    for width in (5, 6):
        pq.write_table(table_of(data[0][:, :width], data[1]), tmp_path / f"{width}.parquet")
    with pytest.raises(InputError, match="vectors of 5 and of 6 values"):
        fit(tmp_path, "y")


def test_a_stream_serves_many_passes_of_one_call_and_no_other_call(table, data, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    reader = table.to_reader(100)
    model = LinearDiscriminantAnalysisCV().fit(reader, "y")
    assert_allclose(model.cv_scores_, LinearDiscriminantAnalysisCV().fit(*data).cv_scores_)
    with pytest.raises(InputError, match="only once"):
        model.transform(reader)
    gc.collect()
    assert not [*tmp_path.iterdir()]


def test_a_query_on_a_stream_loses_no_rows(table, data, monkeypatch):
    monkeypatch.setattr("dask_lda.sources.streams.STREAM_ROWS", 100)
    connection = pytest.importorskip("duckdb").connect()
    query = connection.from_arrow(table.to_reader(100))
    assert_same_model(model := fit(query, "y"), fit(*data))
    with pytest.raises(Exception, match="only once"):  # DuckDB may be the first to say so
        model.transform(query)


@pytest.fixture
def short_flows(monkeypatch):
    """Hold 100 rows at a time, and fail if any go to a disk."""
    monkeypatch.setattr("dask_lda.sources.streams.STREAM_ROWS", 100)
    monkeypatch.setattr("dask_lda.sources.tables.pieces.BATCH_BYTES", 1)
    monkeypatch.setattr("dask_lda.engine.lanes.SPANS_FOR_EACH_THREAD", 1)
    monkeypatch.delattr(tempfile, "mkstemp")


@pytest.mark.parametrize("form", ["reader", "duckdb", "polars lazy"])
def test_one_pass_over_a_stream_needs_no_copy(form, table, data, tmp_path, short_flows):
    model = fit(Input(held(form, table, tmp_path), filters="day != 1"), "y")
    assert_same_model(model, fit(*(np.delete(each, np.s_[200:400], 0) for each in data)))
    assert model.score(held(form, table, tmp_path), "y") == model.score(*data)


def test_a_stream_is_read_no_faster_than_it_is_reduced(table, short_flows, monkeypatch):
    reduced, ahead, add = [], [], Accumulator.add
    monkeypatch.setattr(Accumulator, "add", lambda *given: reduced.append(add(*given)))

    def batches():
        for number, batch in enumerate(table.to_batches(100) * 10):
            ahead.append(number - len(reduced))
            yield batch

    with dask.config.set(num_workers=3):
        model = fit(pa.RecordBatchReader.from_batches(table.schema, batches()), "y")
    assert model.statistics_.n_rows == 6000
    assert max(ahead) <= 3


def test_a_failure_on_either_side_ends_an_endless_stream(table, data, short_flows):
    def endless(bad):
        for number in itertools.count():
            yield bad() if number == 7 else table.to_batches(100)[0]

    infinite = table_of(data[0] + np.inf, data[1]).to_batches(100)[0]
    for bad, cause in [(lambda: infinite, "row 700.* is infinite"), (lambda: 1 / 0, "division by zero")]:
        with pytest.raises(ValueError, match=cause):
            fit(pa.RecordBatchReader.from_batches(table.schema, endless(bad)), "y")


def test_a_bad_row_of_a_stream_is_named(data, short_flows):
    X = data[0].copy()
    X[345, 2] = np.inf
    with pytest.raises(InputError, match=r"row 345, feature 'vector\[2\]' is infinite"):
        fit(table_of(X, data[1]).to_reader(100), "y")


@pytest.mark.parametrize(("n_rows", "batch_rows", "text_bytes"), [(60_000, 2000, 2000), (3000, 1, 1)])
def test_what_a_stream_holds_counts_toward_its_span(n_rows, batch_rows, text_bytes, table, monkeypatch):
    """Columns that are not used, and the mere number of batches."""
    monkeypatch.setattr("dask_lda.engine.lanes.SPANS_FOR_EACH_THREAD", 1)
    rows, alive, counts = table.take(np.arange(batch_rows) + 7 & 511), weakref.WeakSet(), []

    def batches():
        for number in range(n_rows // batch_rows):
            notes = np.zeros(batch_rows * text_bytes, "u1").view(Watched)
            alive.add(notes)
            counts.append(len(alive))
            note = pa.FixedSizeListArray.from_arrays(pa.array(notes), text_bytes)
            labels = pa.array((np.arange(batch_rows) + number) % 3)
            yield pa.record_batch([rows["vector"].chunk(0), labels, note], ["vector", "y", "note"])

    reader = pa.RecordBatchReader.from_batches(next(batches()).schema, batches())
    with dask.config.set(num_workers=2):
        assert class_statistics(Input(reader, "vector"), "y").n_rows == n_rows
    assert 1 < max(counts) < len(counts) / 3


class Watched(np.ndarray):
    __hash__, __eq__ = object.__hash__, object.__eq__


def test_a_batch_of_a_stream_may_have_no_labels_and_so_no_type(table, data):
    class Rows:
        __module__, with_format = "datasets", lambda self, kind: self

        def iter(self, n_rows):
            return [table[:300], table[300:400].set_column(2, "y", pa.nulls(100)), table[400:]]

    expected = fit(*(np.delete(each, np.s_[300:400], 0) for each in data))
    assert_same_model(fit(Rows(), "y", missing="drop"), expected)


def test_a_filter_that_selects_nothing_of_a_stream(table):
    with pytest.raises(InputError, match="'day > 7' selects no row of the stream"):
        fit(Input(table.to_reader(100), filters="day > 7"), "y")


@pytest.mark.parametrize("form", ["reader", "feather", "duckdb"])
def test_results_of_labelled_rows_whose_number_is_unknown(form, table, data, tmp_path):
    model = LinearDiscriminantAnalysis()
    scores = model.fit_transform(Input(held(form, table, tmp_path), "vector"), "y")
    assert_allclose(scores, fit(*data).transform(data[0]), atol=1e-9)
    posteriors = model.leave_one_out(held(form, table, tmp_path), "y")
    assert_allclose(posteriors, fit(*data).leave_one_out(*data), atol=1e-9)


def test_uuids_filter_group_and_are_kept_from_a_joined_table(table, data, tmp_path):
    sites = [uuid.UUID(int=2**128 - 1 - number % 100) for number in range(len(table))]
    joined = pa.table({"id": table["id"], "place": pa.array([each.bytes for each in sites], pa.uuid())})
    rows = partial(Input, table, "vector", join=joined, on="id")
    model = LinearDiscriminantAnalysisCV().fit(rows(), "y", groups="place")
    scores = model.transform(rows(keep="place", filters=f"place == {sites[3]}"))
    dask_lda.to_table(scores, tmp_path / "out.csv")
    assert [*pd.read_csv(tmp_path / "out.csv").place] == [str(sites[3])] * 6


@pytest.mark.parametrize("is_joined", [False, True])
def test_uuid_labels_are_uuids(table, data, tmp_path, is_joined):
    (X, y), kinds = data, np.array([uuid.UUID(int=number * 7**40) for number in range(9)])
    labels = pa.table({"id": table["id"], "kind": pa.array([each.bytes for each in kinds[y]], pa.uuid())})
    rows = table.append_column("kind", labels["kind"])
    rows = Input(table, "vector", join=labels, on="id") if is_joined else Input(rows, "vector")
    model, expected = fit(rows, "kind", ignore_label=kinds[0]), fit(X, y, ignore_label=0)
    assert [*model.classes_] == [*kinds[expected.classes_]]
    dask_lda.to_table(model.predict(Input(table, "vector", keep="id")), tmp_path / "out.csv")
    assert [*pd.read_csv(tmp_path / "out.csv").prediction] == [*map(str, kinds[expected.predict(X)])]


def test_labels_of_any_bytes_are_written(data, tmp_path):
    (X, y), path = data, tmp_path / "out.csv"
    model = fit(X, np.array([b"\xad%d" % label for label in y], object))
    dask_lda.to_table(model.predict(da.from_array(X)), path)
    assert [*pd.read_csv(path).prediction] == [f"\\xad{label}" for label in fit(X, y).predict(X)]


def test_a_data_set_keeps_its_options(table, data, tmp_path):
    rows = held("data set", table, tmp_path)
    assert_same_model(fit(rows, "y"), fit(*data))
    assert rows.format.default_fragment_scan_options.pre_buffer


def test_groups_of_a_stream_are_folds(table, data):
    model = LinearDiscriminantAnalysisCV(cv=3).fit(table.to_reader(100), "y", groups="day")
    expected = LinearDiscriminantAnalysisCV(cv=3).fit(*data, groups=table["day"].to_numpy())
    assert_allclose(model.cv_scores_, expected.cv_scores_)


@pytest.mark.parametrize("output", ["out.parquet", "out.csv", "out.zarr"])
def test_kept_uuids_stay_uuids(table, data, tmp_path, output):
    ids = [uuid.UUID(int=number * 7**40) for number in range(len(table))]
    keys = pa.array([each.bytes for each in ids], pa.uuid())
    pq.write_table(table.set_column(0, "id", keys), tmp_path / "in.parquet")
    labels = pa.table({"id": keys, "kind": data[1]})
    model = fit(Input(tmp_path / "in.parquet", "vector", join=labels, on="id"), "kind")
    scores, path = model.transform(Input(tmp_path / "in.parquet", keep="id")), tmp_path / output
    (dask_lda.to_zarr if "zarr" in output else dask_lda.to_table)(scores, path)
    if "parquet" in output:
        assert pq.read_table(path)["id"].to_pylist() == ids
    else:
        written = pd.read_csv(path).id if "csv" in output else zarr.open_group(path)["id"][:]
        assert [*written] == [*map(str, ids)]


def test_a_key_without_a_match_is_named_as_the_cause(table):
    rows = Input(table.drop_columns("y"), join=table.select(["id", "y"])[1:], on="id")
    with pytest.raises(InputError, match=r"row 0 .*no match in the joined table"):
        fit(rows, "y")


def test_kept_ids_stay_with_their_rows_in_a_query_of_no_fixed_order(table, data, tmp_path):
    query, model = held("duckdb", table, tmp_path).order("random()"), fit(*data)
    dask_lda.to_table(model.transform(Input(query, keep="id")), tmp_path / "out.parquet")
    written = pd.read_parquet(tmp_path / "out.parquet").set_index("id").sort_index()
    assert_allclose(written, model.transform(data[0]), atol=1e-9)


def test_a_damaged_arrow_file(table, tmp_path):
    path = held("feather", table, tmp_path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(DamagedStoreError, match="not Arrow"):
        fit(path, "y")


@pytest.mark.parametrize("library", ["deltalake", "lance"])
@pytest.mark.parametrize("part", ["[ds]*/*.*", "_[dv]*/*.[jm]*"])
def test_damaged_rows_or_logs(library, part, table, tmp_path):
    path = held(library, table, tmp_path)
    for file in path.glob(part):
        file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(InputError, match="store"):
        fit(path, "y")


@pytest.mark.parametrize("library", ["deltalake", "lance"])
def test_a_missing_extra_is_named(library, table, tmp_path, monkeypatch):
    path = held(library, table, tmp_path)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(InputError, match=rf"pip install .*\[{library[:5]}\]"):
        fit(path, "y")


@pytest.mark.parametrize("library", ["deltalake", "lance"])
@pytest.mark.parametrize("place", ["disk", "s3"])
def test_versions_drive_the_checkpoints(library, place, table, data, tmp_path, request, monkeypatch):
    module, read, blocks = pytest.importorskip(library), Counter(), TableSpan.__iter__
    url, options, theirs = str(tmp_path / "store"), None, None
    if place == "s3":
        bucket = request.getfixturevalue("bucket")
        url, options = f"{bucket.url}/store", bucket.options
        theirs = {"aws_access_key_id": options["key"], "aws_secret_access_key": options["secret"]}
        theirs |= {"aws_endpoint": options["endpoint_url"], "aws_region": "us-east-1", "allow_http": "true"}
    write, load = (module.write_dataset, module.dataset) if library == "lance" else (None, module.DeltaTable)
    write = write or (
        lambda rows, url, **more: module.write_deltalake(url, rows, partition_by=["day"], **more)
    )
    monkeypatch.setattr(
        TableSpan, "__iter__", lambda span: (read.update(rows=len(each)) or each for each in blocks(span))
    )

    def rows_read(wanted, source=Input(url, storage_options=options)):  # noqa: B008
        read.clear()
        found = dask_lda.class_statistics(source, "y", checkpoint=tmp_path / "checkpoints")
        assert_allclose(found.means, pd.DataFrame(data[0][wanted]).groupby(data[1][wanted]).mean())
        return read["rows"]

    write(table[:200], url, storage_options=theirs)
    write(table[200:400], url, mode="append", storage_options=theirs)
    assert rows_read(np.s_[:400]) == 400
    write(table[400:], url, mode="append", storage_options=theirs)
    assert rows_read(np.s_[:]) == 200
    earlier = load(url, storage_options=theirs)
    load(url, storage_options=theirs).delete("id < 50")
    assert rows_read(np.s_[50:]) == 150
    write(table[100:], url, mode="overwrite", storage_options=theirs)
    assert rows_read(np.s_[:], earlier) == 200
    assert rows_read(np.s_[100:]) == 500


def commit(path, *actions):
    log = path / "_delta_log"
    (log / f"{len([*log.glob('*.json')]):020}.json").write_text("\n".join(map(json.dumps, actions)))


def test_delta_deletion_vectors_and_later_columns(table, data, tmp_path):
    deltalake, path = pytest.importorskip("deltalake"), tmp_path / "a store"
    settings = {"delta.enableDeletionVectors": "true"}
    properties = deltalake.WriterProperties(max_row_group_size=100)
    deltalake.write_deltalake(
        path, table[:400], partition_by=["site"], configuration=settings, writer_properties=properties
    )
    lines = map(json.loads, (path / f"_delta_log/{0:020}.json").read_text().splitlines())
    added, deleted = next(line["add"] for line in lines if "add" in line), [3, *range(100, 201), 250]
    # One Roaring bitmap of one array, as Spark writes it.
    bitmap = struct.pack(
        f"<IQIIIHHI{len(deleted)}H", 1681511377, 1, 0, 12346, 1, 0, len(deleted) - 1, 16, *deleted
    )
    stored = b"\1" + struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    (path / "deleted.bin").write_bytes(stored)
    vector = {"storageType": "p", "pathOrInlineDv": (path / "deleted.bin").as_uri(), "offset": 1}
    vector |= {"sizeInBytes": len(bitmap), "cardinality": len(deleted)}
    commit(
        path,
        {"remove": {"path": added["path"], "dataChange": True}},
        {"add": added | {"deletionVector": vector}},
    )
    later = table[400:].append_column("note", pa.array(["new"] * 200))
    deltalake.write_deltalake(path, later, mode="append", schema_mode="merge")

    X, y = (np.delete(values, deleted, 0) for values in data)
    model = fit(path, "y")
    assert_same_model(model, fit(X, y))
    assert_allclose(model.transform(Input(path, filters=[("note", "==", None)])), model.transform(X[:-200]))


def test_delta_columns_under_other_names_are_refused(table, tmp_path):
    deltalake = pytest.importorskip("deltalake")
    deltalake.write_deltalake(tmp_path, table, configuration={"delta.columnMapping.mode": "name"})
    with pytest.raises(InputError, match="uses columnMapping"):
        fit(tmp_path, "y")
