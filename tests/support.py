"""Data, stores and an independent oracle for the tests."""

import json
import os
import socket
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import zarr
from click.testing import CliRunner
from sklearn.datasets import load_iris
from zarr.storage import LocalStore, WrapperStore

from dask_lda.cli import main


def iris():
    return load_iris(return_X_y=True)


def blobs(n_rows=600, n_features=6, n_classes=4, dtype="f8", seed=0):
    """Correlated Gaussian classes that overlap."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.arange(n_rows) % n_classes)
    mixing = np.eye(n_features) + 0.3 * rng.standard_normal((n_features, n_features)) / np.sqrt(n_features)
    X = (rng.standard_normal((n_rows, n_features)) + rng.standard_normal((n_classes, n_features))[y]) @ mixing
    return (X + 3).astype(dtype), y


def scatters(X, y, weights=None):
    """Sw and Sb by the definition: two passes in float64, class by class."""
    X, weights = np.asarray(X, float), np.ones(len(y)) if weights is None else np.asarray(weights, float)
    centre = np.average(X, axis=0, weights=weights)
    within, between = np.zeros((2, X.shape[1], X.shape[1]))
    for label in np.unique(y):
        rows, w = X[y == label], weights[y == label]
        mean = np.average(rows, axis=0, weights=w)
        within += (rows - mean).T * w @ (rows - mean)
        between += w.sum() * np.outer(mean - centre, mean - centre)
    return within, between


def eigenvalues(X, y, weights=None):
    within, between = scatters(X, y, weights)
    return scipy.linalg.eigvalsh(between, within)[::-1][: len(np.unique(y)) - 1]


def assert_same_model(model, expected, tolerance=1e-9):
    assert model.classes_.tolist() == expected.classes_.tolist()
    for name in ("eigenvalues_", "scalings_", "means_", "priors_", "coef_"):
        wanted = getattr(expected, name)
        np.testing.assert_allclose(
            getattr(model, name), wanted, rtol=0, atol=tolerance * np.abs(wanted).max()
        )


def write_store(path, X, y, rows=50, *, zarr_format=3, **feature_options):
    """A zarr group with the arrays `X` and `y`, in chunks of `rows`."""
    group = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    every_chunk = {"write_empty_chunks": True}
    group.create_array("X", data=X, config=every_chunk, **{"chunks": (rows, *X.shape[1:])} | feature_options)
    y = y.astype(np.dtypes.StringDType()) if y.dtype.kind in "OU" else y
    group.create_array("y", data=y, chunks=(rows, *y.shape[1:]), config=every_chunk)
    return path


def append_rows(path, X, y):
    for name, values in {"X": X, "y": y}.items():
        zarr.open_array(Path(path, name)).with_config({"write_empty_chunks": True}).append(values)


def files_in(path):
    return {
        str(file.relative_to(path)): file.read_bytes() for file in Path(path).rglob("*") if file.is_file()
    }


class CountingStore(WrapperStore):
    """A local store that counts the reads of each chunk."""

    def __init__(self, store, reads=None):
        super().__init__(store if isinstance(store, LocalStore) else LocalStore(store, read_only=True))
        self.reads = Counter() if reads is None else reads

    async def get(self, key, prototype, byte_range=None):
        if "/c/" in key:
            self.reads[key] += 1
        return await super().get(key, prototype, byte_range)

    def chunks_read(self, array):
        return sum(count for key, count in self.reads.items() if key.startswith(f"{array}/"))


def real_data(name):
    """A published data set (.npz) or R's answers (.json), from the folder that DASK_LDA_TEST_DATA names."""
    folder = os.environ.get("DASK_LDA_TEST_DATA") or pytest.skip("DASK_LDA_TEST_DATA is not set")
    path = Path(folder, name)
    if path.suffix == ".json":
        return json.loads(path.read_text())
    with np.load(path) as arrays:
        return dict(arrays)


def run(*arguments, code=0):
    """Run the command line in this process, and check its exit code."""
    result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def run_json(*arguments):
    return json.loads(run(*arguments, "--json").stdout)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]
