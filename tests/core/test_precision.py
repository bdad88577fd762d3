"""The promise: eigenvalues within 1e-5 of the largest by default, and 1e-9 under "double"."""

import logging

import dask
import dask.array as da
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from dask_lda import InputError, LinearDiscriminantAnalysis, class_statistics
from dask_lda.core.kernel import single, whole
from tests.support import blobs, eigenvalues, real_data, scatters

N_ROWS, N_FEATURES = 2**18, 20


def well_conditioned(rng):
    return blobs(N_ROWS, N_FEATURES)


def ill_conditioned(rng):
    X, y = blobs(N_ROWS, N_FEATURES)
    return X * np.logspace(0, -4, N_FEATURES) @ np.linalg.qr(rng.standard_normal((N_FEATURES,) * 2))[0], y


def far_apart(rng):
    X, y = blobs(N_ROWS, N_FEATURES)
    return X + 1000 * rng.standard_normal((4, N_FEATURES))[y], y


def no_signal(rng):
    return rng.standard_normal((N_ROWS, N_FEATURES)), rng.integers(0, 2, N_ROWS)


def correlated_bits(rng, n_rows=10**6):
    y = rng.integers(0, 3, n_rows)
    flips = rng.random((n_rows, N_FEATURES), "f4") < 0.002 * (1 + (y[:, None] == np.arange(N_FEATURES) % 3))
    return (rng.random((n_rows, 1)) < 0.3) ^ flips, y


def correlated_tenths(rng):
    X, y = correlated_bits(rng, N_ROWS)
    return 0.1 * X, y


def collinear_after_a_good_start(rng):
    X, y = blobs(N_ROWS, N_FEATURES)
    X[20_000:] += 300 * rng.standard_normal((N_ROWS - 20_000, 1))
    return X, y


def level_shift(rng):
    X, y = blobs(N_ROWS, N_FEATURES)
    X[:3000, 0] += 1e5
    return X, y


def huge_units(rng):
    X, y = blobs(N_ROWS, N_FEATURES)
    return X * 1e25, y


def subnormal_squares(rng):
    X, y = blobs(N_ROWS, N_FEATURES)
    X[:, 0] *= 1e-22
    return X, y


def tiny_units(rng):
    X, y = blobs(N_ROWS, N_FEATURES)
    X[:, 0] *= 1e-28
    return X, y


def new_classes_and_moved_means(rng):
    X, y = blobs(N_ROWS, N_FEATURES)
    era = np.arange(N_ROWS) // 50_000
    return X + 40 * (era % 2)[:, None], y + 4 * (era // 2)


def streamed(X, y):
    return pa.table({"X": pa.FixedSizeListArray.from_arrays(X.ravel(), X.shape[1]), "y": y}).to_reader(4096)


@pytest.fixture
def short_spans(monkeypatch):
    monkeypatch.setattr("dask_lda.sources.tables.pieces.BATCH_BYTES", 1)
    with dask.config.set(num_workers=2):
        yield


@pytest.mark.parametrize(
    "make",
    [
        new_classes_and_moved_means,
        well_conditioned,
        ill_conditioned,
        far_apart,
        no_signal,
        correlated_bits,
        correlated_tenths,
        collinear_after_a_good_start,
        level_shift,
        huge_units,
        subnormal_squares,
        tiny_units,
    ],
)
def test_float32_input_keeps_the_promise(make, short_spans):
    X, y = make(np.random.default_rng(1))
    X = X.astype("f4")
    expected = eigenvalues(X, y)
    blocks = da.from_array(X, (3000, -1), name=False)
    for features, labels, precision, tolerance in [
        (X, y, "auto", 1e-5),
        (blocks, y, "auto", 1e-5),
        (streamed(X, y), "y", "auto", 1e-5),
        (blocks, y, "double", 1e-9),
    ]:
        if make is ill_conditioned:
            tolerance = max(tolerance, 1e-7)  # float64 itself, in the oracle too, loses 8 digits here
        found = LinearDiscriminantAnalysis(precision=precision).fit(features, labels).eigenvalues_
        assert_allclose(found, expected, rtol=0, atol=tolerance * expected[0])


def test_a_stream_is_seldom_checked_and_keeps_its_bits(short_spans, monkeypatch):
    X, y = blobs(N_ROWS, N_FEATURES)
    checks, exceeds = [], single.exceeds
    monkeypatch.setattr(single, "exceeds", lambda *given: checks.append(1) or exceeds(*given))
    first = class_statistics(streamed(X.astype("f4"), y), "y")
    assert first.products == {"float32": N_ROWS}
    assert 2 <= len(checks) <= N_ROWS / 4096 / 4
    assert (first.within_scatter == class_statistics(streamed(X.astype("f4"), y), "y").within_scatter).all()


def test_a_stream_whose_axes_weaken_goes_back_to_float32(short_spans):
    X, y = blobs(N_ROWS, N_FEATURES)
    X[50_000:, :2] += np.geomspace(1, 100, N_ROWS - 50_000)[:, None] * X[50_000:, [2]]
    assert 0.5 < assert_promise_kept(X.astype("f4"), y, "stream")["float32"] < 1


def test_rare_outliers_in_a_long_stream_cost_float64_for_their_blocks_alone(short_spans):
    X, y = blobs(4096 * 100, N_FEATURES)
    X[4096 * 19 :: 4096 * 20] = -9999
    with dask.config.set(num_workers=1):
        assert class_statistics(streamed(X.astype("f4"), y), "y").products["float64"] == 4096 * 5


def stored_as(X, dtype):
    if np.dtype(dtype).kind == "f":
        return X.astype(dtype)
    if dtype == "?":
        return np.median(X, axis=0) < X
    limits, (low, high) = np.iinfo(dtype), np.quantile(X[::50], [0, 1])
    levels = limits.min + (X - low) / (high - low) * (float(limits.max) - limits.min)
    return np.rint(levels.clip(limits.min, limits.max)).astype(dtype)


def assert_promise_kept(X, y, chunk_rows=None, **options):
    features, labels = X, y
    if chunk_rows == "stream":
        features, labels = streamed(X, y), "y"
    elif chunk_rows is not None:
        features = da.from_array(X, (chunk_rows, -1), name=False)
    with dask.config.set(num_workers=2):
        quick = LinearDiscriminantAnalysis(**options).fit(features, labels)
    expected = LinearDiscriminantAnalysis(precision="double", **options).fit(X, y)
    assert_allclose(quick.eigenvalues_, expected.eigenvalues_, rtol=0, atol=1e-5 * expected.eigenvalues_[0])
    return quick.statistics_.product_shares


@pytest.fixture(scope="module")
def quick_on_little():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dask_lda.sources.tables.pieces.BATCH_BYTES", 1)
        patch.setattr("dask_lda.engine.statistics.LEAST_QUICK_VALUES", 0)
        yield


@settings(max_examples=130)
@given(
    seed=st.integers(0, 2**32),
    dtype=st.sampled_from(["f4", "f4", "f4", "f2", "i1", "u1", "i2", "u2", "?"]),
    weakness=st.integers(0, 9),  # past this, float64 itself has fewer than five digits left
    n_weak=st.sampled_from([1, 2, 5, 30]),
    is_spread=st.booleans(),
    dead=st.sampled_from([(), (0,), (1e-33, 1e-9)]),
    offset=st.sampled_from([0, 3, 100]),
    outlier=st.sampled_from([0, 0, 30, 300, -9999]),
    outlier_width=st.sampled_from([1, 2, 40]),
    is_sorted=st.booleans(),
    chunk_rows=st.sampled_from([None, 700, 9000, "stream"]),
    tol=st.sampled_from(["auto", 0]),
)
def test_the_promise_holds_on_rows_with_any_defects(
    quick_on_little,
    seed,
    dtype,
    weakness,
    n_weak,
    is_spread,
    dead,
    offset,
    outlier,
    outlier_width,
    is_sorted,
    chunk_rows,
    tol,
):
    rng, n_rows, n_features = np.random.default_rng(seed), 40_000, 40
    y = rng.integers(0, 3, n_rows)
    y = np.sort(y) if is_sorted else y
    X = rng.standard_normal((n_rows, n_features), "f4").astype(float)
    X[:, :2] += 0.5 * rng.standard_normal((3, 2))[y]  # the signal lies in the weakest axes
    X[:, :n_weak] *= 10 ** (-weakness / 2)
    if is_spread:
        X = X @ np.linalg.qr(rng.standard_normal((n_features, n_features)))[0]
    else:
        X[:, :n_weak] += X[:, [-1]]
    X = stored_as(X + offset, dtype)
    if X.dtype.kind == "f":
        X[:, 33 : 33 + len(dead)] *= np.array(dead, X.dtype)
    if outlier and dtype != "?":
        limits = (np.finfo if X.dtype.kind == "f" else np.iinfo)(dtype)
        X[rng.integers(n_rows), :outlier_width] = np.clip(outlier, limits.min, limits.max)
    assert_promise_kept(X, y, chunk_rows, tol=tol)


def with_a_weak_signal(rng):
    X, y = blobs(N_ROWS, 2 * N_FEATURES)
    X[:, 0] = X[:, 1] + 1e-5 * X[:, 0]
    return X, y


def like_a_spectrum(rng):
    X, y = blobs(N_ROWS // 2, 4 * N_FEATURES)
    return X + 30 * rng.standard_normal((len(X), 2)) @ rng.uniform(0.5, 1, (2, X.shape[1])), y


@pytest.mark.parametrize(
    ("make", "dtype", "precision", "products"),
    [
        (well_conditioned, "f4", "auto", "float32"),
        (well_conditioned, "f2", "auto", "float32"),
        (well_conditioned, "f4", "double", "float64"),
        (well_conditioned, "f8", "auto", "float64"),
        (tiny_units, "f4", "auto", "float32"),
        (with_a_weak_signal, "f4", "auto", "float32"),
        (like_a_spectrum, "u2", "auto", "float32"),
        (like_a_spectrum, "u1", "auto", "float32"),
        (ill_conditioned, "f4", "auto", "float64"),
    ],
)
def test_which_products_are_taken(monkeypatch, make, dtype, precision, products):
    monkeypatch.setattr(whole, "has_byte_instructions", lambda: False)
    X, y = make(np.random.default_rng(1))
    assert class_statistics(stored_as(X, dtype), y, precision=precision).products == {products: len(X)}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("sentences", "f4"),
        ("sentences", "f2"),
        ("sentences", "i1"),
        ("fashion", "f4"),
        ("indian_pines", "u2"),
    ],
)
def test_real_rows_need_no_float64(name, dtype):
    X, y, *_ = real_data(f"{name}.npz").values()
    X, chosen = (
        X.reshape(-1, X.shape[-1]),
        np.random.default_rng(0).integers(y.size, size=2**24 // X.shape[-1]),
    )
    X = stored_as(X, dtype) if dtype == "i1" else X.astype(dtype)
    assert "float64" not in assert_promise_kept(X[chosen], y.ravel()[chosen])


@pytest.mark.parametrize("on_byte_instructions", [False, True])
@pytest.mark.parametrize("dtype", ["u1", "i1", "?"])
def test_bytes_are_multiplied_exactly(monkeypatch, quick_on_little, dtype, on_byte_instructions):
    monkeypatch.setattr(
        whole, "has_byte_instructions", lambda: on_byte_instructions
    )  # NumKong runs without too
    X, y = blobs(50_001, 37)
    X[30_000:] *= 4  # which overflows the tiles that suited the first rows
    X = stored_as(X, dtype)
    X[:, 5] = X.max()
    statistics = class_statistics(np.asfortranarray(X) if dtype == "i1" else X, y)
    assert statistics.products == {"int8" if on_byte_instructions else "float32": len(X)}
    expected = scatters(X, y)[0]
    assert_allclose(statistics.within_scatter, expected, rtol=0, atol=1e-12 * expected.max())
    assert not statistics.within_scatter[5].any()


def test_one_outlying_row_costs_float64_for_its_block_alone():
    X, y = blobs(2**20, 8, dtype="f4")
    X[700_001] = -9999
    assert 0 < assert_promise_kept(X, y, 2**14)["float64"] < 0.05


@pytest.mark.parametrize("row", [0, 39_999])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_value_is_named_on_any_path(quick_on_little, row, value):
    for X, y in (blobs(40_000, 8, dtype="f4"), correlated_bits(np.random.default_rng(0), 40_000)):
        X = X.astype("f4")
        X[row, 3] = value
        with pytest.raises(InputError, match=f"row {row:,}, feature 3"):
            class_statistics(X, y)


def test_large_whole_numbers_keep_their_means(quick_on_little):
    X, y = blobs(40_000, 8)
    X = (2**27 + 30 * X).astype("f4")
    assert_allclose(
        class_statistics(X, y).means, class_statistics(X.astype(float), y).means, rtol=0, atol=1e-6
    )


@pytest.mark.parametrize("dtype", ["i1", "u2", "f2"])
def test_scores_of_narrow_types(quick_on_little, dtype):
    X, y = blobs(5000, 40)
    X = stored_as(X, dtype)
    for precision, tolerance in [("auto", 1e-5), ("double", 1e-5 if dtype == "f2" else 1e-11)]:
        model = LinearDiscriminantAnalysis(precision=precision).fit(X, y)
        scores = model.transform(X)
        assert scores.dtype == ("f4" if dtype == "f2" else "f8")
        assert_allclose(scores, (X - model.xbar_) @ model.scalings_, rtol=0, atol=tolerance)


def test_whole_numbers_that_turn_into_fractions(quick_on_little):
    X, y = blobs(40_000, 8, dtype="f4")
    X[:30_000] = np.rint(5 * X[:30_000])
    X[:, 0] = X[:, 1] + np.where(np.arange(len(y)) < 30_000, 0, 1e-3 * X[:, 0])
    assert_promise_kept(X, y, 5000)


def test_a_span_whose_axes_weaken_is_read_again(quick_on_little, caplog):
    X, y = blobs(400_000, 6, dtype="f4")
    X[2000:, 0] = X[2000:, 1]
    with caplog.at_level(logging.INFO, "dask_lda"), dask.config.set(scheduler="sync"):
        X[:2000] *= 0.6
        blocks = da.from_array(X, ((2000, 398_000), -1), name=False)
        assert class_statistics(blocks, y).products == {"float64": len(X)}
    assert "reading a span again in float64" in caplog.text


def test_weights_keep_the_promise():
    X, y = blobs(N_ROWS, N_FEATURES, dtype="f4")
    weights = np.random.default_rng(0).lognormal(0, 2, N_ROWS)
    expected = eigenvalues(X, y, weights)
    assert_allclose(
        LinearDiscriminantAnalysis().fit(X, y, weights).eigenvalues_, expected, atol=1e-5 * expected[0]
    )


def test_float32_means_do_not_drift():
    y = np.arange(400_000) % 2
    X = (1000 + y[:, None] + np.random.default_rng(0).standard_normal((400_000, 12))).astype("f4")
    assert_allclose(class_statistics(X, y).means, np.repeat([[1000], [1001]], 12, axis=1), rtol=0, atol=0.01)


@pytest.mark.parametrize("per_class", [False, True])
def test_an_outlier_that_opens_a_class_costs_no_digits(per_class):
    X, y = blobs(40_000, 3, 2)
    y[:2000], y[0], X[0, 0] = 0, 1, 1e7
    weights = np.where(np.arange(len(y)) == 0, 1e-12, 1)
    statistics = class_statistics(da.from_array(X, (2000, -1)), y, weights, per_class=per_class)
    assert_allclose(statistics.within_scatter, scatters(X, y, weights)[0], rtol=1e-10)


@pytest.mark.parametrize(("dtype", "top"), [("u1", 255), ("i2", 30_000)])
@pytest.mark.parametrize("n_rows", [300, 5000])
def test_integers_do_not_wrap_round(dtype, top, n_rows):
    X, y = blobs(n_rows)
    X = (top - 10 * np.abs(X)).astype(dtype)
    assert_allclose(LinearDiscriminantAnalysis().fit(X, y).eigenvalues_, eigenvalues(X, y), rtol=1e-9)


@pytest.mark.parametrize(
    ("shared", "weak", "products"), [(0, 0, "float32"), (0, 1, "float64"), (1, 0, "float64")]
)
def test_few_rows_for_each_feature(shared, weak, products):
    rng, y = np.random.default_rng(0), np.arange(6000) % 3
    X = rng.standard_normal((len(y), 700)) + shared * rng.standard_normal((len(y), 1)) + 0.01 * y[:, None]
    X[:, 0] = np.where(weak, X[:, 1] + 1e-3 * (X[:, 0] + y), X[:, 0])
    with dask.config.set(scheduler="sync"):
        model = LinearDiscriminantAnalysis().fit(X := X.astype("f4"), y)
    assert list(model.statistics_.products) == [products]
    assert_allclose(model.eigenvalues_, expected := eigenvalues(X, y), rtol=0, atol=1e-5 * expected[0])
