"""NumPy arrays, beside scikit-learn."""

import functools
import timeit
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn import discriminant_analysis as peer
from sklearn.datasets import load_iris
from sklearn.kernel_approximation import Nystroem
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.pipeline import make_pipeline

import dask_lda
from benchmarks.data import Shape
from benchmarks.harness import OURS, Bench, Row, compare, duration, in_new_process, timed

PEER = "scikit-learn"
SOLVERS = ("svd", "lsqr", "eigen")


def _against_fastest(work: str, times: dict[str, float]) -> Row:
    ours = times.pop(OURS)
    return compare(work, {OURS: ours, PEER: min(times.values())})


def _fitting(model: Any, X: Any, y: Any) -> Any:
    def fit() -> None:
        model.fit(X, y)

    return fit


def _linear_models() -> dict[str, Any]:
    models = {solver: peer.LinearDiscriminantAnalysis(solver) for solver in SOLVERS}
    return {OURS: dask_lda.LinearDiscriminantAnalysis(), **models}


def arrays(bench: Bench) -> Iterator[Row]:
    for shape, dtype in [(Shape(32, 10), "f4"), (Shape(256, 100), "f4"), (Shape(100, 5), "f8")]:
        shape = shape.scaled(bench)
        X, y = shape.draw(bench.rows(10**8 // (shape.features * np.dtype(dtype).itemsize), 2000))
        fits = {name: _fitting(model, X.astype(dtype), y) for name, model in _linear_models().items()}
        yield _against_fastest(f"Fit 100 MB of {np.dtype(dtype)} in memory, {shape}", bench.times(fits))


def latency(bench: Bench) -> Iterator[Row]:
    X, y = load_iris(return_X_y=True)
    models = {name: model.fit(X, y) for name, model in _linear_models().items()}
    for work, method, data in [
        ("Fit iris", "fit", (X, y)),
        ("Predict iris", "predict", (X,)),
        ("Predict one row", "predict", (X[:1],)),
    ]:
        calls = {name: functools.partial(getattr(model, method), *data) for name, model in models.items()}
        medians = {
            name: float(np.median(timeit.repeat(call, number=1, repeat=bench.rows(1000, 3))))
            for name, call in calls.items()
        }
        yield _against_fastest(work, medians)


def many_classes(bench: Bench) -> Iterator[Row]:
    for shape, n_rows in [
        (Shape(128, 1000), 200_000),
        (Shape(768, 1000), 100_000),
        (Shape(128, 20_000), 20_000),
    ]:
        shape = shape.scaled(bench)
        ours = dask_lda.LinearDiscriminantAnalysis().fit(*shape.draw(max(10 * shape.classes, 20_000)))
        # The same model in float32, as scikit-learn's own fit would give, without its slow fit.
        theirs = peer.LinearDiscriminantAnalysis()
        theirs.coef_, theirs.intercept_ = ours.coef_.astype("f4"), ours.intercept_.astype("f4")
        theirs.classes_, theirs.n_features_in_ = ours.classes_, shape.features
        X, y = shape.draw(bench.rows(n_rows, 2000), seed=2)
        models = {OURS: ours, PEER: theirs}
        predictions = {
            name: lambda model=model, X=X, y=y: np.mean(model.predict(X) == y)
            for name, model in models.items()
        }
        yield bench.race(f"`predict`, {shape}", predictions, 1e-2)
        yield bench.race(
            f"`score`, {shape}",
            {name: functools.partial(model.score, X, y) for name, model in models.items()},
            1e-2,
        )


def family(bench: Bench) -> Iterator[Row]:
    shape, landmarks = Shape(64, 10).scaled(bench), bench.rows(1000, 50)
    X, y = shape.draw(bench.rows(500_000, 2000))
    kernel = dask_lda.KernelDiscriminantAnalysis(n_landmarks=landmarks)
    gamma = kernel.fit(X[:2000], y[:2000]).gamma_
    nystroem = Nystroem(gamma=gamma, n_components=landmarks, random_state=0)
    pairs = {
        "QDA": (dask_lda.QuadraticDiscriminantAnalysis(), peer.QuadraticDiscriminantAnalysis(), len(X)),
        "Kernel LDA": (
            kernel,
            make_pipeline(nystroem, peer.LinearDiscriminantAnalysis("lsqr", 0.001)),
            len(X) // 5,
        ),
    }
    for name, (ours, theirs, n_rows) in pairs.items():
        rows, labels, models = X[:n_rows], y[:n_rows], {OURS: ours, PEER: theirs}
        work = f"{name} on {n_rows:,} rows, {shape}"
        yield bench.race(
            f"{work}: fit", {name: _fitting(model, rows, labels) for name, model in models.items()}
        )
        scores = {name: functools.partial(model.score, rows, labels) for name, model in models.items()}
        yield bench.race("… and `score`", scores, 0.1)


def cross_validation(bench: Bench) -> Iterator[Row]:
    for shape, n_rows in [(Shape(128, 10), 200_000), (Shape(256, 100), 100_000)]:
        yield _cross_validation(bench, shape.scaled(bench), bench.rows(n_rows, 2000))


def _cross_validation(bench: Bench, shape: Shape, n_rows: int) -> Row:
    (X, y), folds, grid = shape.draw(n_rows), np.arange(n_rows) % 5, np.linspace(0, 0.9, 10).tolist()
    search = GridSearchCV(
        peer.LinearDiscriminantAnalysis("lsqr"), {"shrinkage": grid}, cv=PredefinedSplit(folds)
    )
    ours = dask_lda.LinearDiscriminantAnalysisCV(shrinkages=grid, cv=folds)
    contenders = {
        OURS: lambda: ours.fit(X, y).cv_scores_.mean(axis=0),
        "`GridSearchCV`": lambda: search.fit(X, y).cv_results_["mean_test_score"],
    }
    return bench.race(f"5 folds × 10 shrinkages on {n_rows:,} rows, {shape}", contenders, 1e-2)


def _wide_data(n_rows: int, n_features: int, dtype: str) -> tuple[Any, Any]:
    rng, y = np.random.default_rng(0), np.arange(n_rows) % 40
    X = rng.integers(0, 200, (n_rows, n_features), "u1") + rng.integers(0, 20, (40, n_features), "u1")[y]
    return X.astype(dtype), y


def fit_wide(n_rows: int, n_features: int, dtype: str) -> float:
    return timed(_fitting(dask_lda.LinearDiscriminantAnalysis(), *_wide_data(n_rows, n_features, dtype)))


def wide(bench: Bench) -> Iterator[Row]:
    faces = (400, bench.rows(10_304, 500), "u1")
    models = {OURS: dask_lda.LinearDiscriminantAnalysis(), PEER: peer.LinearDiscriminantAnalysis("svd")}
    row = bench.race(
        "Fit 400 × 10,304, the shape of the ORL faces",
        {name: _fitting(model, *_wide_data(*faces)) for name, model in models.items()},
    )
    yield Row(row.work, f"{row.ours}, {in_new_process(fit_wide, *faces)[1] / 1e6:.0f} MB", row.against)
    seconds, peak = in_new_process(fit_wide, bench.rows(2000, 100), bench.rows(200_000, 500), "f4")
    yield Row("Fit 2,000 × 200,000", f"{duration(seconds)}, {peak / 1e9:.1f} GB")
