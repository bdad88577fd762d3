import pickle
import subprocess
import sys

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import parametrize_with_checks

from dask_lda import InputError
from dask_lda import LinearDiscriminantAnalysis as LDA
from tests.support import assert_same_model, blobs, iris


@parametrize_with_checks([LDA(), LDA(shrinkage="auto", missing="drop")])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("wrap", [np.asarray, da.from_array])
def test_in_a_pipeline_under_a_grid_search(wrap):
    X, y = iris()
    grid = {"lineardiscriminantanalysis__shrinkage": [None, 1.0]}
    search = GridSearchCV(make_pipeline(LDA(n_components=2), SVC()), grid, cv=3, error_score="raise")
    assert search.fit(wrap(X), y).best_score_ > 0.95


def test_inverse_transform_is_the_least_squares_reconstruction():
    X, y = iris()
    model = LDA().fit(X, y)
    scores = model.transform(X)
    rebuilt = model.inverse_transform(scores)
    assert np.mean((rebuilt - X) ** 2) == pytest.approx(0.084, abs=5e-4)
    assert_allclose(model.transform(rebuilt), scores, atol=1e-10)

    model = LDA(1, priors=[0.6, 0.3, 0.1], shrinkage=0.5).fit(X, y)
    design = np.c_[model.transform(X), np.ones(150)]
    assert_allclose(
        model.inverse_transform(da.from_array(design[:, :1])), design @ np.linalg.lstsq(design, X)[0]
    )


@pytest.mark.parametrize("classes", [None, [2, 0, 1]])
def test_partial_fit_of_one_class_at_a_time_equals_one_fit(classes):
    X, y = iris()
    model = LDA(n_components=2).partial_fit(X[:50], y[:50], classes)
    with pytest.raises(InputError, match="only one class"):
        model.predict(X)
    model.partial_fit(X[50:100], y[50:100]).partial_fit(X[100:], y[100:])
    assert_same_model(model, LDA().fit(X, y))


def test_declared_classes():
    X, y = iris()
    model = LDA().partial_fit(X[50:], y[50:], classes=[0, 1, 2])
    assert_allclose(model.predict_proba(X), np.c_[np.zeros(150), LDA().fit(X[50:], y[50:]).predict_proba(X)])
    with pytest.raises(InputError, match=r"\[7\] are not among"):
        model.partial_fit(X[:1], [7])
    assert model.statistics_.n_rows == 100


@pytest.mark.parametrize(
    ("given", "expected"), [("f2", "f4"), ("f4", "f4"), ("f8", "f8"), ("u1", "f8"), ("?", "f8")]
)
def test_the_type_of_the_scores(data, given, expected):
    X, y = data
    X = (X > 3 if given == "?" else np.abs(X)).astype(given)
    model = LDA().fit(X, y)
    lazy = model.transform(da.from_array(X, 100))
    assert model.transform(X).dtype == lazy.dtype == lazy.compute().dtype == expected
    assert_allclose(lazy, (X.astype(float) - model.xbar_) @ model.scalings_, atol=1e-5)


@pytest.mark.parametrize("offset", [0, 1e4])
def test_float32_scores_keep_their_digits_far_from_the_origin(offset):
    X, y = blobs(n_features=40)
    X = (X + offset).astype("f4")
    model = LDA().fit(X, y)
    assert_allclose(model.transform(X), (X.astype(float) - model.xbar_) @ model.scalings_, rtol=0, atol=1e-5)


def test_large_arrays_in_memory_are_shared_among_threads():
    X, y = blobs(200_000, 16)
    model = LDA().fit(X, y)
    assert_allclose(model.transform(X), (X - model.xbar_) @ model.scalings_, atol=1e-10)
    assert (model.predict(X) == (X @ model.coef_.T + model.intercept_).argmax(axis=1)).all()


def test_a_fitted_model_survives_pickling(data):
    model = LDA().fit(*data)
    assert pickle.loads(pickle.dumps(model)).model_id == model.model_id != LDA(ridge=1).fit(*data).model_id


def spoiled(values, place, value):
    values = values.astype(object if value is None else float)
    values[place] = value
    return values


X, y = blobs(3000, 16)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((spoiled(X, (2345, 4), np.nan), y), "row 2,345, feature 4 is missing"),
        ((spoiled(X, (5, 0), -np.inf), y), "row 5, feature 0 is infinite"),
        ((X * 1e200, y), "overflow"),
        ((X, spoiled(y, 1700, np.nan)), "row 1,700 has a missing label"),
        ((X, spoiled(y, 1700, None)), "row 1,700 has a missing label"),
        ((X, y[:-1]), "3,000 rows but labels has 2,999 rows"),
        ((X, y[:1]), "3,000 rows but labels has 1 rows"),
        ((X, y * 0), "only one class, 0"),
        ((X[:5], np.arange(5)), "only one row"),
        ((X[:0], y[:0]), "no rows"),
        ((X, y, spoiled(y, 9, -1)), "row 9 has a negative weight"),
        ((X, y, y * 0), "3,000 zero weight"),
        ((X, X[:, 0]), "continuous"),
        ((X[:, 0], y), "Reshape your data"),
        ((X.astype(str), y), "must be numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("wrap", [np.asarray, lambda values: da.from_array(values, 1100, name=False)])
def test_bad_input_is_named(arguments, message, wrap):
    with pytest.raises(InputError, match=message):
        LDA().fit(*map(wrap, arguments))


def test_bad_input_to_a_fitted_model():
    with pytest.raises(NotFittedError):
        LDA().transform(X)
    model = LDA().fit(X, y)
    with pytest.raises(InputError, match=r"X has 5 features, but .* is expecting 16"):
        model.transform(da.from_array(X[:, :5]))
    for method in (model.transform, model.predict):
        with pytest.raises(InputError, match="row 2,345, feature 4 is missing"):
            method(da.from_array(spoiled(X, (2345, 4), np.nan), 1000)).compute()
        with pytest.raises(InputError, match="row 7, feature 1 is infinite"):
            method(spoiled(X, (7, 1), np.inf))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_twenty_thousand_classes_fit_in_under_a_gigabyte():
    script = """
import pathlib, re, numpy as np, dask_lda
rng = np.random.default_rng(0)
y = rng.permutation(np.arange(200_000) % 20_000)
X = rng.standard_normal((200_000, 128), "f4") + rng.standard_normal((20_000, 128), "f4")[y]
model = dask_lda.LinearDiscriminantAnalysis().fit(X, y)
assert model.score(X[:10_000], y[:10_000]) > 0.99
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) * 1024 < 10**9
