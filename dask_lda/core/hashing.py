"""Seeded pseudo-random numbers that depend on a row or a group alone, and so not on chunking."""

import numpy as np

from dask_lda.core.arrays import Array
from dask_lda.core.labels import as_text


def hash_integers(values: Array, seed: int) -> Array:
    """The finaliser of SplitMix64, which maps distinct integers to distinct hashes."""
    mixed = values.astype(np.uint64) + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(multiplier)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def hash_labels(labels: Array, seed: int) -> Array:
    if labels.dtype.kind in "biu":
        return hash_integers(labels, seed)
    if labels.dtype.kind == "f":  # a whole number hashes alike as a float and as an integer
        whole = labels == np.round(labels)
        return hash_integers(
            np.where(whole, labels.astype(np.int64), labels.astype(float).view(np.int64)), seed
        )
    import pandas as pd

    return hash_integers(pd.util.hash_array(as_text(labels).astype(object)), seed)
