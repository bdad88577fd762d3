"""What the models that project on to Fisher's directions share."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags

from dask_lda import options
from dask_lda.core.arrays import Array
from dask_lda.core.limits import require_memory
from dask_lda.core.rules.base import Rule
from dask_lda.core.rules.gaussians import ClassGaussians
from dask_lda.core.rules.leave_one_out import Removal
from dask_lda.core.solvers.linear import Discriminant, directions_for, solve
from dask_lda.core.solvers.regularise import regularise
from dask_lda.core.statistics import ClassStatistics
from dask_lda.estimators.base import CLASS_RESULTS, Model, result_dtype
from dask_lda.sources.base import Source
from dask_lda.sources.opening import reusable
from dask_lda.stores.parts import Parts


class FisherModel(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Model):
    """A model whose solution is a `Discriminant`, and which reduces the features to a few scores."""

    gives = ("scores", *CLASS_RESULTS)

    @abstractmethod
    def _affine(self, matrix: Array, offsets: Array | float = 0.0, dtype: type = np.float64) -> Rule:
        """(x − xbar_) @ matrix + offsets, for x in the space of the statistics."""

    def class_scores(self) -> Rule:
        discriminant = self.discriminant_
        return self._remembered(
            "classes", lambda: self._affine(discriminant.coefficients.T, discriminant.offsets)
        )

    def projection(self, dtype: type) -> Rule:
        return self._affine(self.scalings_, dtype=dtype)

    def canonical_scores(self, components: Sequence[int]) -> Rule:
        """These discriminant scores, as they are before any alignment or normalising."""
        return self._affine(self.scalings_[:, components])

    def projected_scores(self) -> Rule:
        """Class scores by the Gaussian rule in the kept discriminant components alone."""
        scalings, statistics = self.scalings_, self.statistics_
        points = slopes = (statistics.means - self.xbar_) @ scalings * (statistics.counts > 0)[:, None]
        if self._solved_with.criterion == "trace_ratio":  # whose scores are not white
            slopes = points @ np.linalg.pinv(scalings.T @ self._covariance_times(scalings), hermitian=True)
        with np.errstate(divide="ignore"):
            return self._affine(scalings @ slopes.T, np.log(self.priors_) - np.vecdot(points, slopes) / 2)

    def _covariance_times(self, matrix: Array) -> Array:
        discriminant = self.discriminant_
        within = (1 - discriminant.shrinkage) * self.statistics_.scatter.times(matrix)
        product: Array = (within + discriminant.added_scatter[:, None] * matrix) / discriminant.divisor
        return product

    def _gaussians(self) -> ClassGaussians:
        statistics, discriminant = self.statistics_, self.discriminant_
        if self.covariance == "full":
            statistics.scatter.require_whole("a distance in all directions")
        used = directions_for(statistics, self._solved_with)
        solved = discriminant.shrinkage, discriminant.added_scatter[used.columns]
        whitening = regularise(used, self._solved_with, solved).whitening
        columns = used.columns if len(used.columns) < statistics.n_features else slice(None)
        return ClassGaussians(
            self.classes_, statistics.means, [whitening], columns, discriminant.divisor, whitening.rank
        )

    def _removal(self) -> Removal:
        counts, discriminant = self.statistics_.counts, self.discriminant_
        with np.errstate(divide="ignore"):
            offsets = np.log(self.priors_)
        divisors = np.full(len(counts), discriminant.divisor)
        return Removal(
            counts, offsets, divisors, 1, 1 - discriminant.shrinkage, 0, self._solved_with.unbiased
        )

    def rule_for(self, result: str, source: Source) -> Rule:
        return (
            self.projection(result_dtype(source)) if result == "scores" else super().rule_for(result, source)
        )

    def _solve(self, statistics: ClassStatistics) -> Parts:
        return vars(solve(statistics, self._solve_options()))

    def _adopt(self, solution: Parts) -> None:
        discriminant = self.discriminant_ = options.gather(Discriminant, solution)
        self.priors_, self.xbar_ = discriminant.priors, discriminant.centre
        self.scalings_, self.shrinkage_ = discriminant.scalings, discriminant.shrinkage
        self.eigenvalues_ = discriminant.eigenvalues[: self.scalings_.shape[1]]
        self.explained_variance_ratio_ = self.eigenvalues_ / (discriminant.eigenvalues.sum() or 1)

    def facts(self) -> dict[str, Any]:
        return super().facts() | {
            "components": len(self.eigenvalues_),
            "eigenvalues": self.eigenvalues_,
            "explained_variance_ratio": self.explained_variance_ratio_,
            "wilks_lambda": self.wilks_lambda_,
            "shrinkage": self.shrinkage_,
        }

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _n_features_out(self) -> int:
        return int(self.scalings_.shape[1])

    @property
    def has_natural_priors(self) -> bool:
        return np.allclose(self.statistics_.counts / self.statistics_.total_weight, self.priors_, 1e-12, 0)

    def canonical_eigenvalues(self) -> Array:
        """All the eigenvalues with the classes' shares for priors, as tests of the data need them."""
        statistics, discriminant = self.statistics_, self.discriminant_
        shares = statistics.counts / statistics.total_weight
        if self.has_natural_priors:
            return discriminant.eigenvalues
        solved = np.sqrt(statistics.counts)[:, None] * (
            discriminant.coefficients - shares @ discriminant.coefficients
        )
        between = statistics.between_factor / discriminant.divisor
        is_tall = len(between) > between.shape[1]
        values = (
            np.linalg.eigvals(solved.T @ between).real if is_tall else np.linalg.eigvalsh(solved @ between.T)
        )
        values = np.sort(np.maximum(values, 0))[::-1][: len(discriminant.eigenvalues)]
        return np.pad(values, (0, len(discriminant.eigenvalues) - len(values)))

    @property
    def wilks_lambda_(self) -> float:
        """det Sw / det (Sw + Sb), over all directions: near 0 where the classes lie far apart."""
        return float(np.exp(-np.log1p(self.canonical_eigenvalues()).sum()))

    @property
    def canonical_correlations_(self) -> Array:
        """(n_components,) how strongly each canonical score correlates with the class."""
        eigenvalues = self.canonical_eigenvalues()[: len(self.eigenvalues_)]
        correlations: Array = np.sqrt(eigenvalues / (1 + eigenvalues))
        return correlations

    @property
    def class_distances_(self) -> Array:
        """(K, K) the Mahalanobis distances between the class means."""
        n_classes = len(self.classes_)
        require_memory(
            3 * 8 * n_classes**2, f"the distances of {n_classes:,} classes", "Use means_ and scalings_."
        )
        return self.distances_between(slice(None))

    def distances_between(self, classes: Array | slice) -> Array:
        """The same, for the classes at these positions."""
        products = self.discriminant_.coefficients[classes] @ (self.statistics_.means[classes] - self.xbar_).T
        lengths = products.diagonal()
        distances: Array = np.sqrt(np.maximum((lengths + lengths[:, None]) - (products + products.T), 0))
        return distances

    def fit_transform(self, X: Any, y: Any = None, **fit_options: Any) -> Any:
        fitted: Self = self.fit(X := reusable(X), y, **fit_options)
        return fitted.transform(X)
