"""Quadratic discriminant analysis."""

from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np

from dask_lda.core.arrays import Array, column_squares
from dask_lda.core.rules.base import DiagonalScores, QuadraticScores, Rule
from dask_lda.core.rules.gaussians import ClassGaussians
from dask_lda.core.rules.leave_one_out import Removal
from dask_lda.core.solvers.linear import covariance_divisor, directions_for
from dask_lda.core.solvers.quadratic import solve_quadratic
from dask_lda.core.solvers.regularise import regularise
from dask_lda.core.solvers.whitening import DiagonalWhitening, MatrixWhitening
from dask_lda.core.statistics import ClassStatistics
from dask_lda.errors import InputError
from dask_lda.estimators.base import Model, read_only
from dask_lda.estimators.fitted import solving
from dask_lda.options import FeatureDim
from dask_lda.stores.parts import Parts


class QuadraticDiscriminantAnalysis(Model):
    """A Gaussian with its own covariance for each class, fitted in one pass. Units do not matter.

    Parameters
    ----------
    shrinkage : γ from 0 to 1, or "auto": each covariance moves toward its own diagonal
    pooling : Friedman's λ, from 0 to 1: each covariance moves toward the pooled one, and 1 is linear
        analysis. None pools a class that has few rows, and 0 only one that is singular.
    reg_param : scikit-learn's r: each covariance becomes (1 − r) Σ + r I
    unbiased : divide each scatter by Nₖ − 1, as R does, and not by Nₖ
    others : as for `LinearDiscriminantAnalysis`

    Attributes
    ----------
    classes_, priors_ : (K,)
    means_ : (K, d)
    shrinkage_, pooling_ : (K,) as applied
    rank_, dropped_features_ : as in linear analysis
    statistics_ : the `ClassStatistics` of the rows, with a scatter for each class
    """

    method, per_class = "qda", True

    def __init__(
        self,
        *,
        priors: Any = None,
        shrinkage: float | Literal["auto"] | None = None,
        pooling: float | None = None,
        reg_param: float = 0.0,
        tol: float | Literal["auto"] = "auto",
        unbiased: bool = False,
        covariance: Literal["full", "diagonal"] = "full",
        select: int | None = None,
        costs: Any = None,
        max_distance: float | None = None,
        precision: Literal["auto", "double"] = "auto",
        device: Literal["cpu", "cuda"] = "cpu",
        solver: Literal["svd", "lsqr", "eigen"] = "svd",
        store_covariance: bool = False,
        feature_dim: FeatureDim = None,
        ignore_label: Any = None,
        missing: Literal["raise", "drop"] = "raise",
        absent_chunks: Literal["raise", "fill"] = "raise",
    ) -> None:
        self.priors = priors
        self.shrinkage = shrinkage
        self.pooling = pooling
        self.reg_param = reg_param
        self.tol = tol
        self.unbiased = unbiased
        self.covariance = covariance
        self.select = select
        self.costs = costs
        self.max_distance = max_distance
        self.precision = precision
        self.device = device
        self.solver = solver
        self.store_covariance = store_covariance
        self.feature_dim = feature_dim
        self.ignore_label = ignore_label
        self.missing = missing
        self.absent_chunks = absent_chunks

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, checkpoint: Any = None) -> Self:
        """Fit in one pass. The arguments are those of `LinearDiscriminantAnalysis.fit`."""
        return self._fit_in_one_pass(X, y, sample_weight, checkpoint)

    def _solve(self, statistics: ClassStatistics) -> Parts:
        with solving(statistics.n_features, are_many=True) as each:
            return vars(solve_quadratic(statistics, self._solve_options(), each))

    def _adopt(self, solution: Parts) -> None:
        self.means_ = solution["means"] = self.statistics_.means  # they are part of the model's id
        self.priors_ = solution["priors"]
        self.shrinkage_ = solution["shrinkages"]
        self.pooling_ = solution["poolings"]
        self._scores = (DiagonalScores if self._is_diagonal else QuadraticScores)(
            solution["whitenings"], solution["offsets"], self.means_, self.statistics_.mean
        )

    def class_scores(self) -> Rule:
        return self._scores

    @property
    def _is_diagonal(self) -> bool:
        return bool(self._solution["whitenings"].ndim == 2)

    def _gaussians(self) -> ClassGaussians:
        kind = DiagonalWhitening if self._is_diagonal else MatrixWhitening
        whitenings = [kind(values) for values in self._solution["whitenings"]]
        return ClassGaussians(self.classes_, self.means_, whitenings, slice(None), 1, self.rank_)

    def _removal(self) -> Removal:
        statistics, given, pooling = self.statistics_, self._solved_with, self.pooling_
        pooled = 1.0
        if pooling.any() and not self._is_diagonal:
            statistics.scatter.require_whole("leaving a row out")
            is_shrunk = (self.shrinkage_ > 0) & (statistics.counts > 1)
            spreads = np.einsum("kii->ki", statistics.class_scatters)[is_shrunk]
            if not np.delete(spreads, self.dropped_positions, axis=1).all():
                raise InputError(
                    "leaving one row out would flatter this model: some features do not vary in some "
                    "classes, and each row stays in the diagonal that its class is shrunk toward. Use "
                    "pooling in place of shrinkage, or held-out rows."
                )
            as_solved = replace(given, shrinkage_target="diagonal")
            pooled -= regularise(directions_for(statistics, given), as_solved).shrinkage
        divisors = (1 - pooling) * np.maximum(0, statistics.counts - given.unbiased)
        divisors += pooling * covariance_divisor(statistics, given.unbiased)
        shares = (1 - given.reg_param) * np.array([pooling * pooled, (1 - pooling) * (1 - self.shrinkage_)])
        offsets = self._solution["offsets"]
        return Removal(statistics.counts, offsets, divisors, pooling, shares[0], shares[1], given.unbiased)

    def class_facts(self) -> dict[str, Array]:
        return {"shrinkage": self.shrinkage_, "pooling": self.pooling_}

    @property
    def covariance_(self) -> Array:
        """(K, d, d) each class's covariance as regularised, in the directions in use; (K, d) if diagonal."""
        statistics, whitenings = self.statistics_, self._solution["whitenings"]
        if self._is_diagonal:
            return read_only(np.where(whitenings > 0, whitenings, np.inf) ** -2)
        spread = np.sqrt(statistics.scatter.diagonal() + column_squares(statistics.between_factor))
        roots = np.linalg.pinv(whitenings * spread[:, None]) * spread
        return read_only(roots.transpose(0, 2, 1) @ roots)
