import dask.array as da
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose
from sklearn.datasets import make_circles
from sklearn.metrics.pairwise import pairwise_kernels

from dask_lda import InputError, LinearDiscriminantAnalysis
from dask_lda import KernelDiscriminantAnalysis as KDA
from tests.support import blobs, real_data, scatters


@pytest.mark.parametrize(
    ("kernel", "options"), [("rbf", {"gamma": 0.2}), ("polynomial", {"gamma": 0.02, "degree": 2, "coef0": 1})]
)
def test_all_rows_as_landmarks_is_exact_kernel_fisher_analysis(kernel, options):
    X, y = blobs(90, 4, 3)
    gram = pairwise_kernels(X, metric=kernel, **options)
    within, between = scatters(gram, y)
    # In the dual, a ridge in the feature space is a multiple of the kernel matrix.
    dual = np.linalg.pinv(within + 0.5 * gram, 1e-13, hermitian=True) @ between
    values, vectors = scipy.linalg.eig(dual)
    leading = np.argsort(-values.real)[:2]
    model = KDA(kernel=kernel, shrinkage=None, ridge=0.5, **options).fit(X, y)
    assert_allclose(model.eigenvalues_, values.real[leading], rtol=1e-6)
    for scores, expected in zip(model.transform(X).T, (gram @ vectors.real[:, leading]).T, strict=True):
        assert abs(np.corrcoef(scores, expected)[0, 1]) > 1 - 1e-9


def test_the_linear_kernel_is_linear_analysis(data):
    X, y = data[0] + 1e5, data[1]
    model, linear = (
        KDA(kernel="linear", shrinkage=0.2).fit(X, y),
        LinearDiscriminantAnalysis(shrinkage=0.2).fit(X, y),
    )
    assert_allclose(model.predict_proba(X), linear.predict_proba(X), atol=1e-8)


def test_the_basis_may_be_changed_after_the_pass(data, monkeypatch):
    X, y = data
    after = KDA(n_landmarks=200).fit(X, y)
    monkeypatch.setattr("dask_lda.estimators.kernel.SHRINKAGE_THAT_HIDES_ROUNDING", 1)
    assert_allclose(after.transform(X), KDA(n_landmarks=200).fit(X, y).transform(X), atol=1e-6)


@pytest.mark.parametrize("unit", [1, 1e-6])
def test_concentric_circles(unit):
    X, y = make_circles(1200, noise=0.05, factor=0.5, random_state=0)
    assert KDA().fit(unit * X[:600], y[:600]).score(unit * X[600:], y[600:]) == 1


def test_satellite():
    satellite = real_data("Satellite.npz")
    assert KDA().fit(satellite["X"], satellite["y"]).score(satellite["X_test"], satellite["y_test"]) >= 0.90


def test_landmarks_are_seeded_spread_over_sorted_classes_and_free_of_chunking(small_spans):
    y = np.repeat([0, 1, 2, 3], [2000, 500, 100, 5])
    X = np.c_[y, np.arange(len(y))]
    landmarks = KDA(n_landmarks=66).fit(X, y).landmarks_
    assert sorted(np.bincount(landmarks[:, 0].astype(int))) == [5, 20, 20, 21]
    for rows in (37, 1000):
        assert (KDA(n_landmarks=66).fit(da.from_array(X, rows), y).landmarks_ == landmarks).all()
    assert (KDA(n_landmarks=66, random_state=1).fit(X, y).landmarks_ != landmarks).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": "sigmoid"}, "'rbf', 'polynomial'"),
        ({"gamma": 0}, "positive"),
        ({"n_landmarks": 0}, "at least 1"),
        ({"kernel": "poly", "gamma": 1e300}, "overflows"),
    ],
)
def test_a_bad_option_is_named(data, options, message):
    with pytest.raises(InputError, match=message):
        KDA(**options).fit(*data)


def test_a_missing_value_is_named_by_its_own_feature(data):
    data[0][400, 5] = np.nan
    with pytest.raises(InputError, match="row 400, feature 5"):
        KDA(n_landmarks=8).fit(*data)
