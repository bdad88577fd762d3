"""Find the feature dimension, and match labels to the sample dimensions exactly or not at all."""

from collections.abc import Sequence

import numpy as np

from dask_lda.errors import InputError
from dask_lda.sources.columns import Column
from dask_lda.sources.feature_blocks import without_axis

FEATURE_DIMS = {"feature", "features", "band", "bands", "channel", "channels", "variable", "wavelength"}


def find_feature_axis(
    features: Column, labels: Column | None, asked: str | int | None, hint: str | None
) -> int:
    """`asked` is the user's choice, and `hint` the dimension that a model was fitted along."""
    n_dims, dims = len(features.shape), features.dims
    if n_dims < 2:
        raise InputError(
            f"{features.name} has shape {features.shape}, but needs a sample and a feature dimension. "
            "Reshape your data: use reshape(-1, 1) for one feature, or reshape(1, -1) for one row."
        )
    if isinstance(asked, int):
        if not -n_dims <= asked < n_dims:
            raise InputError(f"feature_dim is {asked}, but {features.name} has {n_dims} dimensions.")
        return asked % n_dims
    if dims and (asked or hint) in dims:
        return dims.index(asked or hint)
    if asked is not None and (dims or hint is None):
        raise InputError(
            f"feature_dim is {asked!r}, but {features.name} has dimensions {dims or 'with no names'}."
        )
    if dims is None:
        return n_dims - 1

    axes = list(range(n_dims))
    if labels is not None and labels.dims and set(labels.dims) < set(dims):
        axes = [axis for axis in axes if dims[axis] not in labels.dims]
    elif labels is not None:
        axes = [axis for axis in axes if without_axis(features.shape, axis) == labels.shape] or axes
    axes = [axis for axis in axes if dims[axis].lower() in FEATURE_DIMS] or axes
    if len(axes) > 1 and axes[-1] != n_dims - 1:
        raise InputError(
            f"any of the dimensions {[dims[axis] for axis in axes]} of {features.name} could hold the "
            "features. Name one with feature_dim (--feature-dim)."
        )
    return axes[-1]


def align(side: Column, features: Column, feature_axis: int | None) -> tuple[int, ...]:
    """For each axis of the labels, weights or groups, the sample axis that it runs along."""
    shape = without_axis(features.shape, feature_axis)
    dims = features.dims and without_axis(features.dims, feature_axis)
    if side.dims and dims:
        if strange := [dim for dim in side.dims if dim not in dims]:
            raise InputError(
                f"{side.name} has the dimension {strange[0]!r}, but the sample dimensions of "
                f"{features.name} are {dims}."
            )
        axes = tuple(dims.index(dim) for dim in side.dims)
    else:
        axes = tuple(range(len(shape) - len(side.shape), len(shape)))
    if not 0 < len(axes) <= len(shape) or side.shape != tuple(shape[axis] for axis in axes):
        raise InputError(
            f"{features.name} has {_rows(shape)} but {side.name} has {_rows(side.shape)}: "
            "inconsistent numbers of samples. Was an append interrupted?"
        )
    for dim in side.dims if side.dims and dims else ():
        ours, theirs = features.index(dim), side.index(dim)
        if ours is not None and theirs is not None and (differ := ours != theirs).any():
            differ &= (ours == ours) | (theirs == theirs)
            if differ.any():
                at = int(np.argmax(differ))
                raise InputError(
                    f"the coordinates {dim!r} of {features.name} and {side.name} disagree: at position {at} "
                    f"they are {ours[at]} and {theirs[at]}. Align the two first."
                )
    return axes


def _rows(shape: Sequence[int]) -> str:
    return f"{shape[0]:,} rows" if len(shape) == 1 else f"rows of shape {tuple(shape)}"
