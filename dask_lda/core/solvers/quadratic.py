"""Quadratic discriminant analysis: one Gaussian for each class."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from dask_lda.core.arrays import Array, arithmetic_noise, is_definite
from dask_lda.core.scatter import Scatter
from dask_lda.core.solvers.directions import Directions
from dask_lda.core.solvers.linear import class_priors, covariance_divisor, directions_for
from dask_lda.core.solvers.regularise import (
    LEAST_SHRINKAGE,
    LEAST_TARGET,
    SolveOptions,
    are_few,
    oracle_shrinkage,
    regularise,
)
from dask_lda.core.statistics import ClassStatistics


@dataclass(frozen=True, eq=False)
class Gaussians:
    """The score of class k is offsets[k] − ‖(x − μₖ) @ whitenings[k]‖² / 2. A vector is a diagonal."""

    priors: Array  # (K,)
    whitenings: Array  # (K, d, r) or (K, d)
    offsets: Array  # (K,)
    shrinkages: Array  # (K,)
    poolings: Array  # (K,)
    rank: int  # of the directions in use
    dropped: Array  # the features not in use


def solve_quadratic(
    statistics: ClassStatistics, options: SolveOptions, each: Callable[..., Iterable[None]] = map
) -> Gaussians:
    """Work where the pooled scatter is the identity, which is free of units and of redundant features."""
    pooled_divisor = covariance_divisor(statistics, options.unbiased)
    priors = class_priors(statistics, options.priors)
    used = directions_for(statistics, options)
    class_scatters = used.statistics.class_scatters
    if statistics.scatter.is_diagonal:
        return _solve_diagonal(statistics, used, priors, pooled_divisor, options)
    pooled = regularise(used, replace(options, shrinkage_target="diagonal")).whitening
    rank, n_classes = pooled.rank, len(priors)
    identity = np.eye(rank)
    basis = pooled.directions(identity)
    rows_per_weight = statistics.effective_rows / statistics.total_weight

    whitenings = np.zeros((n_classes, statistics.n_features, rank))
    half_log_determinants, shrinkages, poolings = np.zeros((3, n_classes))

    def solve_class(k: int, scatter: Array, count: float) -> None:
        noise = used.stored_noise * count / statistics.total_weight
        noise += arithmetic_noise(rank) * scatter.diagonal()
        shrinkage = options.shrinkage or 0
        if isinstance(shrinkage, str):
            shrinkage = oracle_shrinkage(Scatter(scatter), count, noise)
        own = basis.T @ ((1 - shrinkage) * scatter + np.diag(shrinkage * scatter.diagonal())) @ basis
        divisor, pooling = max(0, count - options.unbiased), options.pooling or 0
        floor = (basis.T * noise) @ basis + arithmetic_noise(rank) * np.trace(own) * identity
        is_thin = options.pooling is None and are_few(count * rows_per_weight - 1, len(used.columns))
        is_unfit = is_thin or not is_definite((1 - pooling) * (own - floor) + pooling * identity)
        if not (divisor or pooling) or (is_unfit and not options.reg_param):
            pooling = max(pooling, _borrowed(rank, pooled_divisor * rows_per_weight))
        covariance = (1 - pooling) * own + pooling * identity
        covariance /= (1 - pooling) * divisor + pooling * pooled_divisor
        if options.reg_param:
            covariance = (1 - options.reg_param) * covariance + options.reg_param * basis.T @ basis
        lower = np.linalg.cholesky(covariance)
        whitenings[k, used.columns] = np.linalg.solve(lower, basis.T).T
        half_log_determinants[k] = np.log(lower.diagonal()).sum()
        shrinkages[k], poolings[k] = shrinkage, pooling

    list(each(solve_class, range(n_classes), class_scatters, statistics.counts))
    with np.errstate(divide="ignore"):
        offsets = np.log(priors) - half_log_determinants
    return Gaussians(
        priors, whitenings, offsets, shrinkages, poolings, rank, used.dropped(statistics.n_features)
    )


def _borrowed(rank: int, n_rows: float) -> float:
    """A class that cannot fix its own covariance gets the worth of one row for each feature."""
    return max(rank, 1) / (max(rank, 1) + n_rows)


def _solve_diagonal(
    statistics: ClassStatistics, used: Directions, priors: Array, pooled_divisor: float, options: SolveOptions
) -> Gaussians:
    own, rank, n_features = used.statistics.class_scatters, len(used.columns), statistics.n_features
    divisors = np.maximum(0, statistics.counts - options.unbiased)
    poolings = np.full(len(own), options.pooling or 0.0)
    noise = np.outer(statistics.counts / statistics.total_weight, used.stored_noise)
    is_unfit = (poolings == 0) & ((divisors == 0) | ((own <= noise).any(axis=1) & (not options.reg_param)))
    poolings[is_unfit] = _borrowed(rank, pooled_divisor * statistics.effective_rows / statistics.total_weight)
    pooled = np.maximum(used.within, LEAST_SHRINKAGE * LEAST_TARGET * used.total)
    variances = (1 - poolings[:, None]) * own + np.outer(poolings, pooled)
    variances *= ((1 - options.reg_param) / ((1 - poolings) * divisors + poolings * pooled_divisor))[:, None]
    variances += options.reg_param
    with np.errstate(divide="ignore"):
        offsets = np.log(priors) - np.log(variances).sum(axis=1) / 2
    whitenings = used.widen(variances**-0.5, n_features)
    return Gaussians(
        priors, whitenings, offsets, np.zeros(len(own)), poolings, rank, used.dropped(n_features)
    )
