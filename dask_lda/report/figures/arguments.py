"""Check and choose what a figure is to show."""

from collections.abc import Hashable, Iterable, Iterator, Sequence, Set

import numpy as np
import pandas as pd

from dask_lda.core.arrays import Array
from dask_lda.core.labels import positions_in
from dask_lda.errors import InputError
from dask_lda.estimators.base import Model
from dask_lda.estimators.cross_validated import LinearDiscriminantAnalysisCV
from dask_lda.estimators.fisher import FisherModel
from dask_lda.estimators.linear import LinearDiscriminantAnalysis
from dask_lda.sources.base import Source

Components = int | Sequence[int] | None
Classes = Hashable | Iterable[Hashable]

_FROM_STATISTICS = "LinearDiscriminantAnalysis().fit_statistics(statistics) gives one without reading data."
_NEEDS: dict[type, tuple[str, str]] = {
    Model: ("a fitted dask_lda model", _FROM_STATISTICS),
    FisherModel: ("a model with discriminant scores", _FROM_STATISTICS),
    LinearDiscriminantAnalysis: ("a model linear in the features", "Fit a LinearDiscriminantAnalysis."),
    LinearDiscriminantAnalysisCV: ("a cross-validated model", "Fit a LinearDiscriminantAnalysisCV."),
}


def require_model(model: Model, kind: type, figure: str) -> None:
    if not isinstance(model, kind):
        needed, way_out = _NEEDS[kind]
        raise InputError(f"{figure} needs {needed}, but this is a {type(model).__name__}. {way_out}")
    model.require_fitted()


def labelled_rows(model: Model, X: object, y: object, sample_weight: object = None) -> Source | None:
    if X is None and y is not None:
        raise InputError("y is given but X is None. Pass both, or neither.")
    return None if X is None else model.open_labelled(X, y, sample_weight).repeatable()


def chosen_components(model: FisherModel, components: Components, usual: int, most: int) -> list[int]:
    """The positions of the components to show: those listed, or the first so many."""
    available = model.scalings_.shape[1]
    if not available:
        raise InputError("the model has no components to show, since no feature varies.")
    if components is None:
        return list(range(min(usual, available)))
    chosen = list(components) if np.iterable(components) else []
    if isinstance(components, int | np.integer) and not isinstance(components, bool):
        chosen = list(range(min(components, most + 1)))
    are_whole = all(np.issubdtype(type(component), np.integer) for component in chosen)
    if not 1 <= len(chosen) <= most or not are_whole or len(set(chosen)) < len(chosen):
        raise InputError(
            f"components is {components!r}, but must be a count from 1 to {most}, "
            "or as many different positions, such as (0, 2)."
        )
    if not all(0 <= component < available for component in chosen):
        raise InputError(
            f"components is {components!r}, but the model has {available}, at the positions 0 to "
            f"{available - 1}."
        )
    return [int(component) for component in chosen]


def chosen_classes(known: Array, classes: Classes, most: int, counts: Array | None = None) -> Array:
    """The positions among the model's classes of those listed. With `counts`, each must have rows."""
    wanted = np.asarray(list(classes) if isinstance(classes, Set | Iterator) else classes).ravel()
    if not 1 <= len(wanted) <= most:
        raise InputError(f"classes lists {len(wanted):,}, but this figure can name from 1 to {most}.")
    try:
        positions = positions_in(known, wanted)
    except InputError:  # they are of another type
        positions = np.full(len(wanted), -1)
    if (positions < 0).any():
        raise InputError(
            f"the classes {wanted[positions < 0].tolist()} are not among the model's, {known[:20].tolist()}."
        )
    if counts is not None and len(empty := wanted[counts[positions] == 0]):
        raise InputError(f"the fit saw no rows of the classes {empty.tolist()}. Leave them out.")
    distinct: Array = pd.unique(positions)
    return distinct
