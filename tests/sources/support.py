"""The same data in the shapes that people keep it in."""

from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr

from dask_lda import LinearDiscriminantAnalysis


def fit(X, y=None, *arguments, **options):
    return LinearDiscriminantAnalysis(**options).fit(X, y, *arguments)


def frame_of(X, y):
    return pd.DataFrame(X, columns=[f"f{i}" for i in range(X.shape[1])]).assign(y=y)


def cube_of(X, y):
    """600 rows as a scene of 20 × 30 pixels."""
    return xr.Dataset(
        {"image": (("y", "x", "band"), X.reshape(20, 30, -1)), "truth": (("y", "x"), y.reshape(20, 30))},
        {"y": 500.0 - np.arange(20), "x": 10.0 * np.arange(30), "band": 400 + 10 * np.arange(X.shape[1])},
    )


def save(dataset, path, **options):
    dataset.to_zarr(path, consolidated=False, **options)
    return path


def watch_row_groups(monkeypatch):
    """Count, for each local Parquet file, the row groups that are read."""
    reads, open_file = Counter(), pa.OSFile

    def counting(path, mode="r"):
        reads.update([Path(path).name] * (mode == "r"))
        return open_file(path, mode)

    monkeypatch.setattr(pa, "OSFile", counting)
    return reads
