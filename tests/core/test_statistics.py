import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from dask_lda import InputError, LinearDiscriminantAnalysis, TooLargeError, class_statistics
from tests.support import assert_same_model, blobs, scatters


@pytest.mark.parametrize("per_class", [False, True])
@pytest.mark.parametrize("n_rows", [5, 600, 9000])
def test_statistics_follow_their_definitions(n_rows, per_class):
    X, y = blobs(n_rows, n_classes=3)
    weights = np.random.default_rng(0).uniform(0.1, 3, n_rows)
    statistics = class_statistics(X, y, weights, per_class=per_class)
    within, between = scatters(X, y, weights)
    assert_allclose(statistics.within_scatter, within, atol=1e-9)
    assert_allclose(statistics.between_scatter, between, atol=1e-9)
    assert_allclose(
        statistics.total_scatter, np.cov(X.T, aweights=weights, ddof=0) * weights.sum(), atol=1e-9
    )
    assert_allclose(statistics.sums, [weights[y == k] @ X[y == k] for k in range(3)])
    if per_class:
        raw = [X[y == k].T * weights[y == k] @ X[y == k] for k in range(3)]
        assert_allclose(statistics.outer_product_sums, raw)
        assert_allclose(statistics.class_scatters.sum(axis=0), within, atol=1e-9)


@given(st.data())
def test_chunking_order_splitting_and_merging_change_nothing(draws):
    n_rows, n_features = draws.draw(st.sampled_from([40, 300, 5000])), draws.draw(st.integers(1, 7))
    seed = draws.draw(st.integers(0, 1000))
    X, y = blobs(n_rows, n_features, draws.draw(st.integers(2, 5)), seed=seed)
    X += draws.draw(st.sampled_from([0, 1e4]))
    rng = np.random.default_rng(seed)
    weights = rng.uniform(0.5, 2, n_rows)
    order = draws.draw(st.sampled_from([np.argsort(y), rng.permutation(n_rows)]))
    cuts = sorted(draws.draw(st.sets(st.integers(1, n_rows - 1), max_size=3)))

    def chunked(values):
        return da.from_array(values, [draws.draw(st.integers(max(1, n // 4), n)) for n in values.shape])

    parts = [
        class_statistics(chunked(X[i]), chunked(y[i]), chunked(weights[i])) for i in np.split(order, cuts)
    ]
    merged = sum(draws.draw(st.permutations(parts)))
    whole = LinearDiscriminantAnalysis().fit(X, y, weights)
    assert_same_model(LinearDiscriminantAnalysis().fit_statistics(merged), whole, 1e-7)


@pytest.mark.parametrize(
    "classes",
    [
        np.array([-7, 2**40, 2**62]),
        np.array([0, 200, 255], "u1"),
        np.array([-128, 0, 127], "i1"),
        np.array([1, 2**63, 2**64 - 1], "u8"),
        np.array([1.0, 2.0, 5.0]),
        np.array(["cat", "catfish", "émeu"]),
        np.array(["cat", "catfish", "émeu"], object),
        np.array(["cat", "catfish", "émeu"], np.dtypes.StringDType()),
        np.array([b"a", b"b", b"c"]),
        np.array(["2020-01-01", "2021-01-01", "2022-01-01"], "datetime64[D]"),
    ],
    ids=lambda classes: str(classes.dtype),
)
def test_labels_of_any_type_are_merged_by_value(classes):
    X, codes = blobs(n_classes=3)
    y, late = classes[codes], codes == 0
    statistics = class_statistics(X[~late], y[~late]) + class_statistics(X[late], y[late])
    assert statistics.classes.tolist() == classes.tolist()
    assert_allclose(statistics.means, class_statistics(X, codes).means)


def test_numbers_and_text_are_not_taken_for_each_other(data):
    X, y = data
    with pytest.raises(InputError, match="int and str"):
        class_statistics(X, y) + class_statistics(X, y.astype(str))


@pytest.mark.parametrize("per_class", [False, True])
def test_select_and_relabel_equal_a_new_pass(data, per_class):
    X, y = data
    statistics = class_statistics(X, y, per_class=per_class)
    changed = statistics.select([4, 1]).relabel({0: "b", 1: "a", 2: "b", 3: "c"})
    expected = class_statistics(X[:, [4, 1]], np.array(list("babc"))[y], per_class=per_class)
    assert changed.classes.tolist() == ["a", "b", "c"]
    for name in ["counts", "means", "within_scatter"] + ["class_scatters"] * per_class:
        assert_allclose(getattr(changed, name), getattr(expected, name))


def test_misuse_is_named(data):
    statistics = class_statistics(*data)
    with pytest.raises(InputError, match="different features: one has 6 and another has 2"):
        statistics + statistics.select([0, 1])
    with pytest.raises(InputError, match="per_class=True"):
        _ = statistics.class_scatters
    with pytest.raises(InputError, match="cannot relabel 9"):
        statistics.relabel({9: 1})
    with pytest.raises(InputError, match="cannot select from 6"):
        statistics.select([6])
    with pytest.raises(ValueError, match="read-only"):
        statistics.means[0] = 0


def test_few_rows_stay_a_factor_until_they_outnumber_the_features():
    X, y = blobs(60, 50)
    first, second, third = (class_statistics(X[i::3], y[i::3]) for i in range(3))
    assert (first + second).scatter.is_factor
    assert not (first + second + third).scatter.is_factor
    assert_allclose((first + second + third).within_scatter, scatters(X, y)[0], atol=1e-10)


def test_what_cannot_fit_is_refused_before_it_is_read():
    def never(block):
        raise AssertionError("read")

    X = da.zeros((10**7, 10**6), chunks=(10**7 // 8, -1), dtype="f4").map_blocks(
        never, meta=np.empty((0, 0), "f4")
    )
    with pytest.raises(TooLargeError, match=r"would need .* TiB"):
        class_statistics(X, da.zeros(10**7, dtype=int))


def test_row_ids_as_labels_are_refused():
    with pytest.raises(TooLargeError, match="row id"):
        class_statistics(np.zeros((600_000, 2)), np.arange(600_000))


def test_too_many_class_scatters_are_refused():
    with pytest.raises(TooLargeError, match="pooled"):
        class_statistics(np.zeros((4000, 4000), "u1"), np.arange(4000), per_class=True)
