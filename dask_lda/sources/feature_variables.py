"""Decide which variables of a dataset or a zarr group hold the features."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_lda.core.statistics import columns_named
from dask_lda.errors import InputError
from dask_lda.sources.alignment import FEATURE_DIMS
from dask_lda.sources.location import LOCATIONS


@dataclass(frozen=True)
class Choice:
    """One variable with a feature dimension or, if `stacked`, variables of one feature each."""

    names: list[str]
    stacked: bool


def choose_variables(
    variables: Mapping[str, Any], labels: Any, fitted: Sequence[str] | None, feature_dim: Any
) -> Choice:
    """Each of the `variables`, among which are no coordinates or labels, has `dims`, `shape` and `dtype`.

    `fitted` are the feature names of a model, and `feature_dim` was asked for or was the model's.
    """
    if labels is not None and not hasattr(labels, "shape"):
        labels = None if isinstance(labels, LOCATIONS) else np.asarray(labels)
    if fitted is not None and not variables.keys().isdisjoint(fitted):
        columns_named(fitted, list(variables))
        return Choice(list(fitted), stacked=True)
    found = {name: array for name, array in variables.items() if array.shape and array.dtype.kind in "biuf"}
    if "X" in found and len(found["X"].shape) > max(1, 0 if labels is None else len(labels.shape)):
        return Choice(["X"], stacked=False)
    along = {name: array for name, array in found.items() if feature_dim in array.dims and array.shape[1:]}
    if labels is not None:
        found = {name: array for name, array in (along or found).items() if _covers(array, labels)}
    found = found if labels is not None else along or found
    if not found:
        raise InputError(
            f"none of the variables {list(variables)[:20]} holds numbers for each sample, so none can be "
            "the features."
        )

    most_dims = max(len(array.shape) for array in found.values())
    widest = {name: array for name, array in found.items() if len(array.shape) == most_dims}
    first = next(iter(widest.values()))
    beyond_labels = most_dims > (1 if labels is None else len(labels.shape))
    has_feature_dim = bool(along) or any(str(dim).lower() in FEATURE_DIMS for dim in first.dims)
    alike = all(set(array.dims) == set(first.dims) for array in widest.values())
    others = sum(math.prod(array.shape) for name, array in found.items() if name not in widest)
    if alike and not (beyond_labels and has_feature_dim) and len(widest) > 1 and not others:
        return Choice(list(widest), stacked=True)
    if len(widest) == 1 and (has_feature_dim or math.prod(first.shape) > others):
        return Choice(list(widest), stacked=not beyond_labels)
    listed = ", ".join(f"{name!r} {tuple(array.dims)}" for name, array in list(found.items())[:20])
    raise InputError(
        f"it is not clear which of the variables hold the features: {listed}. Select them from the "
        "dataset, or name them with features (--features)."
    )


def _covers(array: Any, labels: Any) -> bool:
    if dims := getattr(labels, "dims", None):
        return set(dims) <= set(array.dims)
    return set(labels.shape) <= set(array.shape)
