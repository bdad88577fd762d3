"""The trace ratio, the comparison with PCA, and what a fitted model says about its classes."""

import numpy as np
import pytest
import scipy.spatial.distance
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA
from sklearn.model_selection import StratifiedKFold, cross_val_score, train_test_split
from sklearn.neighbors import NearestCentroid

from dask_lda import InputError, QuadraticDiscriminantAnalysis, compare_with_pca
from dask_lda import LinearDiscriminantAnalysis as LDA
from tests.support import blobs, iris, real_data, scatters


def trace_ratio(W, within, between):
    return np.trace(W.T @ between @ W) / np.trace(W.T @ within @ W)


def test_the_trace_ratio_on_iris():
    X, y = iris()
    model, classic = LDA(2, criterion="trace_ratio").fit(X, y), LDA(2).fit(X, y)
    assert_allclose(model.scalings_.T @ model.scalings_, np.eye(2), atol=1e-12)
    assert trace_ratio(model.scalings_, *scatters(X, y)) == pytest.approx(23.763578, abs=1e-6)
    assert trace_ratio(np.linalg.qr(classic.scalings_)[0], *scatters(X, y)) == pytest.approx(15.06, abs=0.005)
    assert (model.predict_proba(X) == classic.predict_proba(X)).all()


def test_the_trace_ratio_uses_no_null_direction():
    X, y = iris()
    X = np.c_[X, X[:, 0]]
    W = LDA(2, criterion="trace_ratio").fit(X, y).scalings_
    assert_allclose(W[0], W[4], atol=1e-10)
    assert 20 < trace_ratio(W, *scatters(X, y)) < 30


@pytest.mark.parametrize("shape", [(500, 12, 6), (30, 70, 5)])
def test_the_trace_ratio_is_the_maximum(shape):
    X, y = blobs(*shape)
    W = LDA(3, criterion="trace_ratio", ridge=3).fit(X, y).scalings_
    within, between = scatters(X, y)
    within += 3 * np.eye(shape[1])
    span = np.linalg.svd(X - X.mean(axis=0))[2][: min(shape[0] - 1, shape[1])]
    # No W does better exactly when the leading eigenvalues here sum to zero.
    gap = span @ (between - trace_ratio(W, within, between) * within) @ span.T
    assert np.linalg.eigvalsh(gap)[-3:].sum() == pytest.approx(0, abs=1e-8)


def test_loadings_and_measures_of_separation():
    X, y = iris()
    model, (within, between) = LDA(1).fit(np.c_[X, np.ones(150)], y), scatters(X, y)
    scores = model.transform(np.c_[X, np.ones(150)])
    assert_allclose(model.loadings_, np.r_[np.corrcoef(X.T, scores.T)[:4, 4:], [[0]]])
    assert model.wilks_lambda_ == pytest.approx(np.linalg.det(within) / np.linalg.det(within + between))
    fitted = np.array([scores[y == k].mean() for k in range(3)])[y]
    assert_allclose(model.canonical_correlations_, np.corrcoef(scores[:, 0], fitted)[0, 1])
    means = model.means_[:, :4]
    distances = scipy.spatial.distance.cdist(means, means, "mahalanobis", VI=np.linalg.inv(within / 150))
    assert_allclose(model.class_distances_, distances)


@pytest.mark.parametrize("shape", [(600, 8, 5), (60, 100, 4)])
def test_the_comparison_with_pca(shape):
    X, X_test, y, y_test = train_test_split(*blobs(*shape), random_state=0)
    model = LDA().fit(X, y)
    table = compare_with_pca(model, X_test, y_test, n_components=2)
    reductions = {
        "raw": np.asarray,
        "PCA": PCA(2).fit(X).transform,
        "LDA": lambda rows: model.transform(rows)[:, :2],
    }
    for name, reduce in reductions.items():
        within, between = map(np.trace, scatters(reduce(X), y))
        accuracy = NearestCentroid().fit(reduce(X), y).score(reduce(X_test), y_test)
        expected = [
            reduce(X).shape[1],
            (between / len(X)) ** 0.5,
            (within / len(X)) ** 0.5,
            between / within,
            accuracy,
        ]
        assert_allclose(table.loc[name], expected)
    assert_allclose(compare_with_pca(model.statistics_, n_components=2), table.drop(columns="accuracy"))
    with pytest.raises(InputError, match="only a linear model"):
        compare_with_pca(QuadraticDiscriminantAnalysis())


def test_indian_pines_beside_pca():
    scene = real_data("indian_pines.npz")
    X, y = scene["cube"][scene["labels"] > 0], scene["labels"][scene["labels"] > 0]
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.5, stratify=y, random_state=0)
    accuracy = compare_with_pca(LDA().fit(X, y), X_test, y_test).accuracy
    assert_allclose(accuracy[["LDA", "PCA"]], [0.778, 0.392], atol=5e-4)


def test_faces_with_more_features_than_rows():
    faces = real_data("orl_faces.npz")
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    assert cross_val_score(LDA(), faces["X"], faces["y"], cv=folds).mean() >= 0.9725
    model = LDA().fit(faces["X"], faces["y"])
    assert model.statistics_.scatter.is_factor and model.shrinkage_ > 0
