"""R 4.2.2 with MASS 7.3-58.2, and figures from the literature, on real data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import train_test_split

from dask_lda import LinearDiscriminantAnalysis
from tests.support import real_data, run, run_json, write_store


@pytest.mark.parametrize("name", ["iris", "iris_priors", "crabs", "fgl", "vowel", "Satellite"])
def test_the_answers_of_r(name):
    answers = real_data(f"{name}.json")
    X, y = (real_data(answers["data"])[key] for key in "Xy")
    priors = answers["prior"] if name == "iris_priors" else None
    model = LinearDiscriminantAnalysis(unbiased=True, priors=priors).fit(X, y)
    signs = np.sign(np.sum(model.scalings_ * answers["scaling"], axis=0))
    rows = X[answers["spread_rows0"]]
    assert_allclose(model.scalings_ * signs, answers["scaling"], rtol=0, atol=1e-8)
    assert_allclose(model.transform(rows) * signs, answers["scores_spread"], rtol=0, atol=1e-8)
    assert_allclose(model.predict_proba(rows), answers["posterior_spread"], rtol=0, atol=1e-8)
    assert_allclose(model.explained_variance_ratio_, answers["proportion_of_trace"], rtol=0, atol=1e-8)
    assert (model.predict(X) != y).sum() == answers["train_errors"]


def test_vowel_as_in_the_elements_of_statistical_learning():
    vowel = real_data("vowel.npz")
    model = LinearDiscriminantAnalysis().fit(vowel["X"], vowel["y"])
    assert (model.predict(vowel["X"]) != vowel["y"]).sum() == 167
    assert (model.predict(vowel["X_test"]) != vowel["y_test"]).sum() == 257


def through_the_command_line(folder, X, y, X_test, *options):
    """The scores and predictions for `X_test`."""
    import xarray as xr

    train, test = (
        write_store(folder / "train.zarr", X, y, 500),
        write_store(folder / "test.zarr", X_test, y, 500),
    )
    assert run_json("fit", train, "--model", folder / "model", *options)["rows"] == len(X)
    for command in ("transform", "predict"):
        run(command, test, "--model", folder / "model", "--output", folder / command)
    return xr.open_zarr(folder / "transform").scores.values, xr.open_zarr(
        folder / "predict"
    ).prediction.values


def test_satellite_from_zarr(tmp_path):
    satellite, answers = real_data("Satellite.npz"), real_data("Satellite.json")
    X, y = satellite["X"], satellite["y"]
    scores, predictions = through_the_command_line(
        tmp_path, X, y, np.r_[X, satellite["X_test"]], "--unbiased"
    )
    assert_allclose(
        np.abs(scores[answers["spread_rows0"]]), np.abs(answers["scores_spread"]), rtol=0, atol=1e-8
    )
    assert (predictions[len(X) :] != satellite["y_test"]).sum() == answers["test_errors"] == 343


def test_indian_pines_from_zarr(tmp_path):
    scene = real_data("indian_pines.npz")
    labelled = scene["labels"] > 0
    X, y = scene["cube"][labelled], scene["labels"][labelled]
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.5, stratify=y, random_state=0)
    scores, predictions = through_the_command_line(tmp_path, X, y, X_test)
    assert scores.shape == (5125, 15)
    assert (predictions == y_test).sum() == 4036
