import csv
import datetime

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
from dask.callbacks import Callback
from numpy.testing import assert_allclose, assert_array_equal

from dask_lda import Input, InputError, OutputConflictError
from dask_lda.outputs.table_writer import to_table
from tests.sources.support import cube_of, fit, frame_of, save
from tests.support import files_in, run, run_json

SCORES = ["score_0", "score_1", "score_2"]
IDS = [f"{number:04}" for number in range(600)]
DATES = [datetime.date(2024, 1, 1) + datetime.timedelta(day) for day in range(600)]


def read(path):
    return pd.read_csv(path, dtype={"id": str}) if path.suffix == ".csv" else pd.read_parquet(path)


@pytest.fixture
def frame(data):
    return frame_of(*data)


@pytest.fixture
def model(frame):
    return fit(frame, "y")


@pytest.fixture
def table(frame, tmp_path):
    frame.assign(id=IDS, date=DATES).to_parquet(tmp_path / "in.parquet", row_group_size=170)
    return tmp_path / "in.parquet"


@pytest.fixture(params=["out.csv", "out.parquet"])
def output(request, tmp_path):
    return tmp_path / request.param


@pytest.mark.parametrize("source", ["in.parquet", "in.csv"])
@pytest.mark.parametrize("name", ["out.csv", "out.parquet", "out.zarr"])
def test_keys_are_carried_over(source, name, table, frame, model, tmp_path, small_spans):
    pd.read_parquet(table).to_csv(tmp_path / "in.csv", index=False)
    model.save(tmp_path / "model")
    paths = [tmp_path / source, "--model", tmp_path / "model", "--output", tmp_path / name]
    assert run_json("transform", *paths, "--keep=id,date")["rows"] == 600
    found = xr.open_zarr(paths[-1]) if name == "out.zarr" else read(paths[-1])
    assert_allclose(found.scores if name == "out.zarr" else found[SCORES], model.transform(frame), atol=1e-12)
    assert found["id"].values.tolist() == IDS
    assert pd.to_datetime(found["date"].values.tolist()).date.tolist() == DATES
    run("transform", *paths, code=3)


def test_kept_columns_keep_their_types(model, frame, tmp_path, scheduler):
    keys = {"n": pa.array([None, 2**60 + 1] * 300), "at": pa.array(range(600), pa.timestamp("ms", "CET"))}
    pq.write_table(pa.table({**frame, **keys}), tmp_path / "in.parquet", row_group_size=100)
    features = Input(tmp_path / "in.parquet", keep=["n", "at"])
    to_table([model.predict(features), model.predict_proba(features)], tmp_path / "out.parquet")
    found = pq.read_table(tmp_path / "out.parquet")
    assert found.column_names == ["n", "at", "prediction", *(f"probability_{k}" for k in range(4))]
    assert found.select(["n", "at"]).equals(pa.table(keys))
    assert_array_equal(found["prediction"], model.predict(frame))


@pytest.mark.parametrize("route", ["xarray", "store"])
def test_a_cube_becomes_a_row_for_each_pixel(route, data, output, tmp_path):
    cube = cube_of(*data).expand_dims(time=pd.to_datetime(["2024-05-06"])).drop_vars("x").chunk(y=7)
    source = cube if route == "xarray" else save(cube, tmp_path / "in.zarr")
    to_table(fit(cube, "truth").transform(source), output)
    found = read(output)
    assert list(found) == ["time", "y", "x", *SCORES]
    assert (pd.Timestamp(found.time[31]), found.y[31], found.x[31]) == (pd.Timestamp("2024-05-06"), 499, 1)
    assert_allclose(found[SCORES], fit(*data).transform(data[0]), atol=1e-12)


@pytest.mark.parametrize("lazy", [False, True])
def test_an_incomplete_row_has_a_null_prediction(lazy, frame, output, tmp_path):
    frame.loc[1, "f0"] = np.nan
    frame.to_parquet(tmp_path / "in.parquet")
    model = fit(frame, "y", missing="drop")
    features = dd.from_pandas(frame, 3) if lazy else tmp_path / "in.parquet"
    to_table([model.predict(features), model.transform(features)], output)
    found = pd.read_csv(output, skip_blank_lines=False) if output.suffix == ".csv" else read(output)
    assert found.isna().sum(axis=1).tolist() == [0, 4] + [0] * 598


def test_text_is_safe_in_a_spreadsheet(frame, tmp_path):
    frame = frame.assign(y=np.array(["=1+1", "@a", "-1", " +b"])[frame.y], **{"=key": "-2+3"})
    frame.to_parquet(tmp_path / "in.parquet")
    features = Input(tmp_path / "in.parquet", keep="=key")
    to_table(fit(features, "y").predict(features), tmp_path / "out.csv")
    header, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header == ["'=key", "prediction"]
    assert {cell for row in rows for cell in row} == {"'-2+3", "'=1+1", "'@a", "-1", "' +b"}


def test_only_our_own_file_is_replaced_and_only_when_asked(model, frame, output):
    to_table(model.transform(frame), output)
    with pytest.raises(OutputConflictError, match="--overwrite"):
        to_table(model.predict(frame), output)
    to_table(model.predict(frame), output, overwrite=True)
    found = read(output)
    assert list(found) == ["prediction"]
    getattr(found[:5], f"to_{output.suffix[1:]}")(output, index=False)
    with pytest.raises(OutputConflictError, match="dask-lda did not write"):
        to_table(model.predict(frame), output, overwrite=True)
    assert len(read(output)) == 5


def test_the_input_is_never_replaced(model, table, frame, tmp_path):
    to_table(model.transform(Input(table, keep=list(frame))), tmp_path / "ours.parquet")
    for source, target in ((tmp_path / "ours.parquet",) * 2, (tmp_path, tmp_path / "new.parquet")):
        with pytest.raises(OutputConflictError, match="overlaps the input"):
            to_table(model.transform(source), target, overwrite=True)


def test_a_failure_leaves_things_as_they_were(model, frame, output, tmp_path, small_spans):
    to_table(model.transform(frame), output)
    frame.loc[599, "f0"] = np.nan
    frame.to_parquet(tmp_path / "in.parquet", row_group_size=50)
    before = files_in(tmp_path)
    for path in (output, output.with_stem("new")):
        with pytest.raises(InputError, match="row 599"):
            to_table(model.transform(tmp_path / "in.parquet"), path, overwrite=True)
    assert files_in(tmp_path) == before


def test_writing_leaves_dasks_callbacks_as_they_were(model, data, tmp_path):
    with Callback(), dask.config.set(num_workers=2):
        before = set(Callback.active)
        to_table(model.transform(da.from_array(data[0], (15, -1))), tmp_path / "out.parquet")
        assert Callback.active == before


def test_rows_are_written_as_they_are_computed(model, frame, tmp_path, monkeypatch):
    events, write = [], pq.ParquetWriter.write_table
    monkeypatch.setattr(pq.ParquetWriter, "write_table", lambda *given: events.append(-1) or write(*given))
    parts = dd.from_map(lambda at: events.append(1) or frame[at : at + 20], range(0, 600, 20), meta=frame[:0])
    with dask.config.set(num_workers=2):
        to_table(model.transform(parts), tmp_path / "out.parquet")
    assert len(events) == 60
    assert np.cumsum(events).max() <= 4  # two under way and one queued, while one is written
