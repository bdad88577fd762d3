"""NetCDF, HDF5, .npy and raster files, by path."""

import os
import warnings

import numpy as np
import pytest
import xarray as xr

import dask_lda
from dask_lda import Input, LinearDiscriminantAnalysis
from dask_lda.errors import DamagedStoreError, InputError, TransientError
from dask_lda.sources.grids.box_reader import BoxReader
from tests.sources.support import cube_of, fit
from tests.support import assert_same_model, blobs, real_data, run, run_json

UTM = (20.0, 0.0, 500_000.0, 0.0, -20.0, 4_480_000.0)


@pytest.fixture
def h5py():
    return pytest.importorskip("h5py")


@pytest.fixture
def netcdf():
    pytest.importorskip("h5netcdf")


@pytest.fixture
def small_blocks(monkeypatch, small_spans):
    monkeypatch.setattr("dask_lda.sources.grids.storage.SMALLEST_UNIT", 5000)


@pytest.fixture
def values_read(monkeypatch):
    """The number of values in each box that is read from any file."""
    sizes, decode = [], BoxReader._decode
    monkeypatch.setattr(BoxReader, "_decode", lambda self, box: sizes.append(box.size) or decode(self, box))
    return sizes


def write_raster(path, bands, *, transform=UTM, crs="EPSG:32616", driver="GTiff", then=None, **options):
    pytest.importorskip("rioxarray")
    import rasterio

    bands = bands.reshape(-1, *bands.shape[-2:])
    count, height, width = bands.shape
    place = {"crs": crs, "transform": rasterio.Affine(*transform)}
    with rasterio.open(
        path, "w", driver, width, height, count, dtype=bands.dtype, **place, **options
    ) as file:
        file.write(bands)
        if then:
            then(file)
    return path


def bands_of(X):
    return X.T.reshape(-1, 20, 30)


def write_shards(folder, values, edges, prefix="part"):
    folder.mkdir(exist_ok=True)
    for number, part in enumerate(np.split(values, edges), 8):  # part-10 comes after part-9
        np.save(folder / f"{prefix}-{number}.npy", part)
    return folder


@pytest.mark.parametrize("layout", [np.asarray, np.asfortranarray, lambda X: X.astype(">f8")])
def test_npy_shards_give_the_model_and_the_results_of_their_rows(tmp_path, data, layout, small_blocks):
    X, y = data
    features, expected = write_shards(tmp_path / "X", layout(X), [130, 130, 400]), fit(X, y)
    labels = write_shards(tmp_path / "y", y, [130, 130, 400])
    np.save(tmp_path / "all.npy", y)
    (nested := tmp_path / "days").mkdir()
    write_shards(nested / "day=9", X[:200], [50])
    write_shards(nested / "day=10", X[200:], [50])
    listed = [features / f"part-{number}.npy" for number in (8, 9, 10, 11)]
    for given in (
        (features, labels),
        (f"{features}/part-*.npy", f"{labels}/*.npy"),
        (listed, [str(labels / path.name) for path in listed]),
        (f"{tmp_path}/X*/**/*.npy", tmp_path / "all.npy"),
        (features, write_shards(tmp_path / "other", y, [7])),
        (features, y),
        (Input(nested, format="npy"), y),
        (f"{nested}/**/*.npy", y),
        (X, labels),
    ):
        assert_same_model(fit(*given), expected)
    np.testing.assert_allclose(expected.transform(features).compute(), expected.transform(X))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_cube_in_a_npy_file_may_have_its_features_along_any_axis(tmp_path, data, order, axis, small_blocks):
    X, y = data
    np.save(tmp_path / "cube.npy", np.moveaxis(X.reshape(20, 30, 6), 2, axis).copy(order))
    model = fit(tmp_path / "cube.npy", y.reshape(20, 30), feature_dim=axis)
    assert_same_model(model, fit(X, y))
    assert (model.predict(tmp_path / "cube.npy").compute().ravel() == fit(X, y).predict(X)).all()


def test_bad_shards_are_refused(tmp_path, data):
    X, y = data
    features = write_shards(tmp_path / "X", X, [200])
    with pytest.raises(InputError, match=r"part-8.npy.* has 200 rows, but .* has 201"):
        fit(features, write_shards(tmp_path / "y", y, [201]))
    with pytest.raises(InputError, match="no file matches"):
        fit(f"{features}/other*.npy", y)
    with pytest.raises(InputError, match="is one array, not a group"):
        fit(Input(features, filters="day > 3"), y)
    np.save(tmp_path / "objects.npy", y.astype(object))
    with pytest.raises(InputError, match="pickled objects"):
        fit(features, tmp_path / "objects.npy")
    os.truncate(features / "part-9.npy", 1000)
    with pytest.raises(DamagedStoreError, match=r"part-9\.npy .* has 1,000 of its"):
        fit(features, y)
    np.save(features / "part-9.npy", X[200:, :5])
    with pytest.raises(InputError, match=r"\(200, 6\), but .* \(400, 5\)"):
        fit(features, y)


def test_a_moving_window_of_shards_reads_only_the_new_one(tmp_path, data, values_read):
    X, y = data
    features, labels = (write_shards(tmp_path / n, v, [150, 300, 480]) for n, v in {"X": X, "y": y}.items())

    def window(*numbers):
        paths = ([folder / f"part-{number}.npy" for number in numbers] for folder in (features, labels))
        return LinearDiscriminantAnalysis().fit(*paths, checkpoint=tmp_path / "kept")

    window(8, 9, 10)
    values_read.clear()
    assert_same_model(window(9, 10, 11), fit(X[150:], y[150:]))
    assert sum(size for size in values_read if size > 1) == 120 * 7


def test_a_file_that_is_replaced_is_not_read(tmp_path, data):
    X, y = data
    np.save(tmp_path / "X.npy", X)
    scores = fit(X, y).transform(tmp_path / "X.npy")
    np.save(tmp_path / "X.npy", X[::-1])
    with pytest.raises(TransientError, match="changed while"):
        scores.compute()


def test_hdf5_data_sets_are_found_by_name(tmp_path, data, h5py, scheduler, small_blocks):
    X, y = data
    names, path = np.array(["ash", "élm", "fir", "oak"], object)[y], tmp_path / "data.h5"
    with h5py.File(path, "w") as file:
        file.create_dataset("run/vectors", data=X, chunks=(64, 4), compression="gzip")
        file["run/kind"], file["id"], file["note"] = names, np.arange(600) * 3, "a scalar"
    model = fit(path, "run/kind")
    assert_same_model(model, fit(X, names))
    assert_same_model(fit(X, f"{path}/run/kind"), model)
    rows = Input(path, "run/vectors", keep=["id", "run/kind"], filters="id >= 900")
    dask_lda.to_zarr(model.transform(rows), tmp_path / "out.zarr")
    written = xr.open_zarr(tmp_path / "out.zarr", consolidated=False)
    np.testing.assert_allclose(written.scores, model.transform(X[300:]))
    assert written.kind.values.tolist() == names[300:].tolist() and written.id[0] == 900
    with pytest.raises(InputError, match=r"no array 'run/knd' .* It has: id, note, run/kind, run/vectors"):
        fit(path, "run/knd")


@pytest.mark.parametrize("chunks", [None, (100, 6)])
def test_hdf5_rows_that_were_never_written_are_not_taken_for_zeros(tmp_path, data, h5py, chunks):
    X, y = data
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["y"], stored = y, file.create_dataset("X", X.shape, X.dtype, chunks=chunks)
        if chunks:
            stored[:500] = X[:500]
    with pytest.raises(DamagedStoreError, match="never written"):
        fit(tmp_path / "data.h5")
    assert dask_lda.class_statistics(tmp_path / "data.h5", absent_chunks="fill").n_rows == 600


@pytest.mark.parametrize("ending", ["npy", "h5"])
def test_memory_does_not_grow_with_the_file(tmp_path, ending, values_read):
    X, y = np.ones((400_000, 64), "f4"), np.arange(400_000) % 3
    if ending == "npy":
        np.save(tmp_path / "X.npy", X)
    else:
        with pytest.importorskip("h5py").File(tmp_path / "X.h5", "w") as file:
            file["X"] = X
    assert dask_lda.class_statistics(tmp_path / f"X.{ending}", y).n_rows == len(X)
    assert max(values_read) <= X.size / 10


@pytest.mark.parametrize(("name", "engine"), [("a.nc", "h5netcdf"), ("a.nc", "scipy"), ("a.h5", "h5netcdf")])
def test_netcdf_is_decoded_and_matched_by_name(tmp_path, data, netcdf, name, engine, small_blocks):
    scene, path = cube_of(*data), tmp_path / name
    scene.image[3, 4, 2] = np.nan
    packed = {"image": {"dtype": "i2", "scale_factor": 0.001, "_FillValue": -9999}}
    scene.transpose("band", "y", "x").to_netcdf(path, engine=engine, encoding=packed)
    with xr.open_dataset(path, engine=engine) as decoded:
        expected = fit(decoded.load(), "truth", missing="drop")
    with pytest.raises(InputError, match=r"at \(3, 4\), feature '420' is missing"):
        fit(path, "truth")
    model = fit(path, "truth", missing="drop")
    assert_same_model(model, expected)
    dask_lda.to_zarr(model.predict(path), tmp_path / "map.zarr")
    written = xr.open_zarr(tmp_path / "map.zarr", consolidated=False, mask_and_scale=False).prediction
    xr.testing.assert_equal(written, model.predict(decoded.isel(band=slice(None, None, -1))))


def test_netcdf_files_follow_each_other_in_time(tmp_path, netcdf):
    X, y = blobs(1200)
    days = np.array(["2024-05-01", "2024-06-01"], "M8[ns]")
    scenes = [cube_of(X[i::2], y[i::2]).expand_dims(time=days[i : i + 1]) for i in (0, 1)]
    for number, scene in enumerate(scenes):
        scene.to_netcdf(tmp_path / f"day{number}.nc", engine="h5netcdf")
    model = fit(f"{tmp_path}/day*.nc", "truth")
    assert_same_model(model, fit(X, y))
    assert_same_model(fit(Input(tmp_path, newest={"time": 1}), "truth"), fit(X[1::2], y[1::2]))
    dask_lda.to_zarr(model.transform(f"{tmp_path}/day*.nc"), tmp_path / "out.zarr")
    written = xr.open_zarr(tmp_path / "out.zarr", consolidated=False).scores
    xr.testing.assert_allclose(written, model.transform(xr.concat(scenes, "time")))
    scenes[1].assign_coords(x=scenes[1].x + 5).to_netcdf(tmp_path / "day1.nc", engine="h5netcdf")
    with pytest.raises(InputError, match=r"coordinates 'x' of .*day0.* and .*day1.* disagree"):
        fit(f"{tmp_path}/day*.nc", "truth")


@pytest.mark.parametrize(
    ("name", "given", "options"),
    [
        ("a.tif", "a.tif", {"tiled": True, "blockxsize": 16, "blockysize": 16, "compress": "deflate"}),
        ("a.tiff", "a.tiff", {"interleave": "band", "transform": (20, 5, 100, 5, -20, 900)}),
        ("a.dat", "a.hdr", {"driver": "ENVI", "interleave": "bil"}),
    ],
)
def test_a_rasters_model_applies_to_any_input_with_its_bands(
    tmp_path, data, name, given, options, small_blocks
):
    X, y = data
    write_raster(tmp_path / name, bands_of(X), **options)
    place = {"transform": options.get("transform", UTM)}
    labels = write_raster(tmp_path / "labels.tif", y.astype("u1").reshape(20, 30), **place)
    model, expected = fit(tmp_path / given, labels), fit(X, y)
    assert_same_model(model, expected)
    assert_same_model(fit(X.reshape(20, 30, 6), labels), expected)
    other = write_raster(tmp_path / "other.tif", bands_of(X)[:, :7], crs="EPSG:32617")
    for scene in (X, cube_of(X, y).image, other):
        found = np.ravel(model.predict(scene))
        assert (found == expected.predict(X)[: len(found)]).all()
    with pytest.raises(InputError, match="has 7 features"):
        model.predict(write_raster(tmp_path / "wider.tif", bands_of(X)[[0, *range(6)]]))


def test_bands_may_be_described_or_be_a_file_each(tmp_path, data):
    X, y = data
    bands, truth = bands_of(X), y.reshape(20, 30)

    def described(order):
        then = lambda file: setattr(file, "descriptions", [f"B{i}" for i in order])  # noqa: E731
        return write_raster(tmp_path / f"from{order[0]}.tif", bands[order], then=then)

    model = fit(described([0, 1, 2, 3, 4, 5]), truth)
    assert (model.predict(described([5, 4, 3, 2, 1, 0])).compute().ravel() == model.predict(X)).all()
    for number, band in enumerate(bands):
        write_raster(tmp_path / f"B{number + 8}.tif", band)
    assert_same_model(fit(f"{tmp_path}/B*.tif", truth), model)
    with (
        warnings.catch_warnings(action="ignore"),
        xr.open_dataarray(tmp_path / "from5.tif", engine="rasterio") as opened,
    ):
        scene = opened.load().isel(band=[1, 0, 2, 3, 4, 5])
    assert (model.predict(scene).values.ravel() == model.predict(X)).all()


def test_scenes_and_labels_that_do_not_pair_up_are_explained(tmp_path, data):
    truth = data[1].astype("u1").reshape(20, 30)
    scenes = [write_raster(tmp_path / f"{name}.tif", bands_of(data[0])) for name in "ab"]
    with pytest.raises(InputError, match="partial_fit on each"):
        fit(scenes, [write_raster(tmp_path / f"{name}.tif", truth) for name in "cd"])
    with pytest.raises(InputError, match="Transpose"):
        fit(scenes[0], truth.T)
    with pytest.raises(InputError, match=r"numbers of samples\.$"):
        fit(scenes[0], truth[::2, ::2])


def test_a_projection_outlives_the_encoding_that_unlinks_it(tmp_path, data, netcdf):
    path = write_raster(tmp_path / "a.tif", bands_of(data[0]))
    with warnings.catch_warnings(action="ignore"), xr.open_dataset(path, engine="rasterio") as scene:
        scene.to_netcdf(tmp_path / "a.nc", engine="h5netcdf", encoding={"band_data": {"zlib": True}})
    dask_lda.to_zarr(fit(*data).predict(tmp_path / "a.nc"), tmp_path / "map.zarr")
    assert "UTM zone 16N" in xr.open_zarr(tmp_path / "map.zarr").spatial_ref.crs_wkt


@pytest.mark.parametrize("by", ["nodata", "mask", "scales"])
def test_a_rasters_no_data_is_heeded(tmp_path, data, by):
    X, y = (1000 * data[0]).astype("i2"), data[1]
    valid, scales = np.arange(600) % 7 > 0, np.arange(1.0, 7) if by == "scales" else np.ones(6)
    stored = np.where(valid[:, None], X, -9999).astype("i2")
    options = {
        "nodata": {"nodata": -9999},
        "mask": {"then": lambda file: file.write_mask(valid.reshape(20, 30))},
        "scales": {"nodata": -9999, "then": lambda file: setattr(file, "scales", scales)},
    }
    path = write_raster(tmp_path / "a.tif", bands_of(stored), **options[by])
    labels = write_raster(tmp_path / "labels.tif", y.astype("u1").reshape(20, 30), nodata=0)
    with pytest.raises(InputError, match="no-data"):
        fit(path, labels)
    used = valid & (y > 0)
    assert_same_model(fit(path, labels, missing="drop"), fit(X[used] * scales, y[used]), 1e-6)


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        (UTM, {"transform": (20, 0, 500_020, 0, -20, 4_480_000)}, "coordinates 'x' .* disagree"),
        (UTM, {"crs": "EPSG:32617"}, "zone 16N, but .* zone 17N"),
        (UTM, {"transform": (20, 1, 500_000, 1, -20, 4_480_000)}, "different grids"),
        ((20, 5, 100, 5, -20, 900), {"transform": (20, 5, 120, 5, -20, 900)}, "different grids"),
        (UTM, {"transform": (20, 0, 500_000.000001, 0, -20, 4_480_000)}, None),
    ],
)
def test_labels_on_another_grid_are_refused(tmp_path, data, ours, theirs, message):
    X, y = data
    cube = write_raster(tmp_path / "a.tif", bands_of(X), transform=ours)
    labels = write_raster(tmp_path / "labels.tif", y.astype("u1").reshape(20, 30), **theirs)
    if message is None:
        assert_same_model(fit(cube, labels), fit(X, y))
    else:
        with pytest.raises(InputError, match=message):
            fit(cube, labels)


def test_indian_pines_goes_from_two_geotiffs_to_a_map_in_two_commands(tmp_path, monkeypatch):
    pines = real_data("indian_pines.npz")
    monkeypatch.chdir(tmp_path)
    write_raster("cube.tif", pines["cube"].transpose(2, 0, 1))
    write_raster("labels.tif", pines["labels"].astype("u1"))
    run("fit", "cube.tif", "--labels", "labels.tif", "--ignore-label", 0, "--model", "model.zarr")
    run("predict", "cube.tif", "--model", "model.zarr", "--output", "map.tif")
    expected = fit(pines["cube"], pines["labels"], ignore_label=0).predict(pines["cube"])
    with pytest.importorskip("rasterio").open("map.tif") as written:
        assert (written.crs.to_epsg(), written.transform[:6]) == (32616, UTM)
        assert (written.read(1) == expected).mean() > 0.999
    assert run_json("info", "cube.tif")["arrays"]["bands"]["shape"] == [200, 145, 145]


def test_a_job_runs_again_only_when_one_of_its_files_changes(tmp_path, data):
    X, y = data
    write_raster(tmp_path / "cube.img", bands_of(X), driver="ENVI")
    write_raster(tmp_path / "labels.tif", y.astype("u1").reshape(20, 30))
    job = tmp_path / "job.toml"
    job.write_text(
        '[input]\nsource = "cube.img"\nlabels = "labels.tif"\n[output]\npath = "runs"\nreport = false'
    )
    assert [run_json("run", job)["status"] for _ in range(2)] == ["published", "unchanged"]
    write_raster(tmp_path / "labels.tif", y[::-1].astype("u1").reshape(20, 30))
    assert run_json("run", job)["status"] == "published"
    header = tmp_path / "cube.hdr"
    header.write_text(header.read_text().replace("interleave = bsq", "interleave = bip"))
    assert run_json("run", job)["status"] == "published"


def test_files_on_object_storage_are_read_on_a_cluster(tmp_path, data, bucket, client, h5py, netcdf):
    import s3fs

    X, y = data
    write_raster(tmp_path / "cube.img", bands_of(X), driver="ENVI")
    write_raster(tmp_path / "labels.tif", y.astype("u1").reshape(20, 30))
    cube_of(X, y).to_netcdf(tmp_path / "cube.nc", engine="h5netcdf")
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["X"], file["y"] = X, y
    write_shards(tmp_path / "X", X, [250])
    np.save(tmp_path / "y.npy", y)
    s3fs.S3FileSystem(**bucket.options).put(f"{tmp_path}/", f"{bucket.url}/", recursive=True)
    for name, labels in {
        "cube.hdr": f"{bucket.url}/labels.tif",
        "cube.nc": "truth",
        "rows.h5": "y",
        "X": f"{bucket.url}/y.npy",
        "X/part-*.npy": y,
    }.items():
        assert_same_model(
            fit(Input(f"{bucket.url}/{name}", storage_options=bucket.options), labels), fit(X, y)
        )


@pytest.mark.parametrize(("name", "needs"), [("a.nc", "h5netcdf"), ("a.h5", "h5py"), ("a.tif", "rioxarray")])
def test_a_damaged_or_absent_file_is_named(tmp_path, name, needs):
    pytest.importorskip(needs)
    with pytest.raises(InputError, match=f"{name} does not exist"):
        fit(tmp_path / name)
    (tmp_path / name).write_text("not what it seems")
    with pytest.raises(DamagedStoreError, match=f"{name} is damaged, unfinished or not"):
        fit(tmp_path / name)
