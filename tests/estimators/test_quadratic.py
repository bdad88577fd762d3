import numpy as np
import pytest
import scipy.special
import scipy.stats
from numpy.testing import assert_allclose

from dask_lda import InputError, LinearDiscriminantAnalysis, class_statistics
from dask_lda import QuadraticDiscriminantAnalysis as QDA
from tests.support import blobs, iris, real_data


@pytest.mark.parametrize("name", ["iris", "iris_priors", "crabs", "vowel", "Satellite"])
def test_the_answers_of_r(name):
    answers = real_data(f"{name}.json")
    X, y = (real_data(answers["data"])[key] for key in "Xy")
    model = QDA(unbiased=True, priors=answers["prior"] if name == "iris_priors" else None).fit(X, y)
    rows = X[answers["qda"]["spread_rows0"]]
    assert_allclose(model.predict_proba(rows), answers["qda"]["posterior_spread"], rtol=0, atol=1e-8)
    assert (model.predict(X) != y).sum() == answers["qda"]["train_errors"]
    assert not model.pooling_.any()


def test_vowel_as_in_the_elements_of_statistical_learning():
    vowel = real_data("vowel.npz")
    model = QDA().fit(vowel["X"], vowel["y"])
    assert (model.predict(vowel["X"]) != vowel["y"]).sum() == 6
    assert (model.predict(vowel["X_test"]) != vowel["y_test"]).sum() == 244


def test_a_class_too_small_for_r_is_pooled():
    glass = real_data("fgl.npz")
    X, y = glass["X"], glass["y"]
    model = QDA(unbiased=True).fit(X, y)
    assert model.classes_[model.pooling_ > 0].tolist() == ["Tabl"]
    assert model.score(X, y) > 0.65 and (model.predict(X[y == "Tabl"]) == "Tabl").all()


@pytest.mark.parametrize(("shrinkage", "pooling"), [(None, 0), (0.3, 0), (0, 0.4), (0.2, 0.1)])
@pytest.mark.parametrize("shape", [(600, 6, 4), (3000, 30, 20)])
def test_against_explicit_gaussians(shape, shrinkage, pooling):
    X, y = blobs(*shape)
    X *= 1 + y[:, None] % 2
    members = [X[y == k] for k in range(shape[2])]
    scatters = [np.cov(rows.T, ddof=0) * len(rows) for rows in members]
    scores = []
    for rows, scatter in zip(members, scatters, strict=True):
        blend = ((1 - pooling) * scatter + pooling * sum(scatters)) / (
            (1 - pooling) * len(rows) + pooling * len(X)
        )
        blend += (shrinkage or 0) * (np.diag(blend.diagonal()) - blend)
        scores.append(scipy.stats.multivariate_normal(rows.mean(axis=0), blend).logpdf(X) + np.log(len(rows)))
    model = QDA(shrinkage=shrinkage, pooling=pooling).fit(X, y)
    assert_allclose(
        model.predict_log_proba(X), scipy.special.log_softmax(np.transpose(scores), axis=1), atol=1e-8
    )


def test_full_pooling_is_linear_analysis(data):
    linear = LinearDiscriminantAnalysis().fit(*data)
    assert_allclose(
        QDA(pooling=1).fit(*data).predict_proba(data[0]), linear.predict_proba(data[0]), atol=1e-10
    )


@pytest.mark.parametrize("options", [{}, {"shrinkage": 0.3}, {"shrinkage": "auto", "pooling": 0.2}])
@pytest.mark.parametrize("n_rows", [101, 103, 150])
def test_units_and_constant_columns_do_not_matter(options, n_rows):
    X, y = (values[:n_rows] for values in iris())
    changed = np.c_[X * [1e-8, 1, 1e9, 3] + [0, 1e4, 0, 0], np.full(n_rows, 0.1)]
    expected = QDA(**options).fit(X, y).predict_proba(X)
    assert_allclose(QDA(**options).fit(changed, y).predict_proba(changed), expected, atol=1e-7)


def test_a_copied_column_does_not_matter():
    X, y = iris()
    wider = np.c_[X, X[:, 0]]
    assert_allclose(QDA().fit(wider, y).predict_proba(wider), QDA().fit(X, y).predict_proba(X), atol=1e-9)


def test_only_constant_features_predict_by_prior():
    model = QDA(shrinkage="auto").fit(np.ones((9, 2)), [0, 1, 1] * 3)
    assert_allclose(model.predict_proba([[1, 1]]), [[1 / 3, 2 / 3]])


def test_from_parts(data):
    X, y = data
    expected = QDA().fit(X, y).predict_proba(X)
    model = QDA().partial_fit(X[y < 2], y[y < 2], classes=range(4))
    assert not model.predict_proba(X)[:, 2:].any()
    assert_allclose(model.partial_fit(X[y >= 2], y[y >= 2]).predict_proba(X), expected, atol=1e-10)
    with pytest.raises(InputError, match="per_class=True"):
        QDA().fit_statistics(class_statistics(X, y))
