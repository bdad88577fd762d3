"""Fitting, for the models whose statistics do not depend on their options."""

from abc import abstractmethod
from typing import Any, ClassVar, Literal, Self

import numpy as np

from dask_lda.core.labels import factorize, positions_in
from dask_lda.core.statistics import ClassStatistics
from dask_lda.engine.progress import stage
from dask_lda.engine.statistics import required_labels, source_statistics
from dask_lda.errors import InputError, TooFewClassesError
from dask_lda.estimators.base import DiscriminantModel


class StatisticsModel(DiscriminantModel):
    _per_class: ClassVar[bool] = False

    precision: Literal["auto", "double"]
    _declared_classes: Any

    @abstractmethod
    def _solve(self, statistics: ClassStatistics) -> None:
        """Set the fitted attributes, or raise and change nothing."""

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, checkpoint: Any = None) -> Self:
        """Fit in one pass.

        Parameters
        ----------
        X : (n, d) features, as an array, a frame, an xarray object, or a path, URL, store or `Input`
        y, sample_weight : (n,) as an array, or as the name of a part of `X`; weights are frequencies
        checkpoint : a folder in which the statistics of each span are kept, so that only what changed is read
        """
        source = self._open_for_fit(X, y, sample_weight)
        reduction = self._summarise(source, self._per_class)
        return self.fit_statistics(source_statistics(source, reduction, checkpoint))

    def fit_statistics(self, statistics: ClassStatistics) -> Self:
        """Fit from statistics, without reading any data."""
        if not isinstance(statistics, ClassStatistics):
            raise InputError(f"expected ClassStatistics, but got {type(statistics).__name__}.")
        with stage("solve"):
            self._solve(statistics)
        self._adopt(statistics)
        self._declared_classes = None
        return self

    def partial_fit(self, X: Any, y: Any = None, classes: Any = None, sample_weight: Any = None) -> Self:
        """Add rows to those seen so far. `classes`, if given, lists every label that may occur.

        While the rows are too few for a model, the error is put off until the model is used.
        """
        going_on = self.__sklearn_is_fitted__()
        if going_on:
            source = self._open(X, required_labels(X, y), sample_weight)
        else:
            source = self._open_for_fit(X, y, sample_weight)
        statistics = source_statistics(source, self._summarise(source, self._per_class))
        statistics = self.statistics_ + statistics if going_on else statistics

        declared = (
            getattr(self, "_declared_classes", None) if classes is None else factorize(np.asarray(classes))[0]
        )
        if declared is not None:
            if len(strange := statistics.classes[positions_in(declared, statistics.classes) < 0]):
                raise InputError(
                    f"the labels {strange[:10].tolist()} are not among the classes {declared[:20].tolist()}."
                )
            statistics = statistics.with_classes(declared)
        try:
            self.fit_statistics(statistics)
        except TooFewClassesError as error:
            self._adopt(statistics)
            self._unsolved = str(error)
        self._declared_classes = declared
        return self
