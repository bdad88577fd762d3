"""Fisher's linear discriminant analysis."""

from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np

from dask_lda.core.arrays import Array, column_squares, with_diagonal_added
from dask_lda.core.rules.base import Affine, Chain, Rule, UnitLength
from dask_lda.core.solvers.orthonormal import best_rotation, regression_on, residual_directions
from dask_lda.core.statistics import ClassStatistics, columns_named
from dask_lda.engine.statistics import allows_float32
from dask_lda.errors import InputError
from dask_lda.estimators.base import Model, read_only, result_dtype
from dask_lda.estimators.export import export, to_sklearn
from dask_lda.estimators.fisher import FisherModel
from dask_lda.options import FeatureDim
from dask_lda.outputs.results import result_of
from dask_lda.sources.base import Request, Source
from dask_lda.sources.opening import open_source
from dask_lda.stores.folder import open_folder
from dask_lda.stores.parts import Parts

# Within this many deviations of it, centring after the product costs at most 3 bits, and saves a pass.
NEAR_THE_ORIGIN = 8


class LinearDiscriminantAnalysis(FisherModel):
    """Fisher's linear discriminant analysis, fitted in one pass over data of any size.

    Parameters
    ----------
    n_components : the columns of `transform`; by default min(K − 1, rank of the features)
    priors : in the order of `classes_`, or a mapping or series by label, or "uniform"; by default the shares
    shrinkage : γ from 0 to 1, or "auto": Sw becomes (1 − γ) Sw + γ T. None is "auto" if the rows are few.
    shrinkage_target : T is (tr Sw / d) I for "identity", or diag(Sw) for "diagonal"
    ridge : λ, for Sw + λI after any shrinkage
    tol : drop the axes whose standardised deviation is less; "auto" drops weak ones that separate nothing
    unbiased : divide Sw by N − K, as R does, and not by N
    min_eigenvalue : drop the components whose eigenvalue is less
    criterion : "trace_ratio" projects on to the orthonormal W with the largest tr(WᵀSbW) / tr(WᵀSwW)
    covariance : "diagonal" takes the features to be independent within classes, so that any number fit
    select : use only so many features, chosen by `ClassStatistics.stepwise`; the input stays the full one
    residual_components : more columns of `transform`: principal components of what the scores do not explain
    normalize : `transform` gives rows of unit length
    costs : K × K, true classes down, or a frame by label; `predict` minimises the expected cost
    max_distance : beyond this `mahalanobis` distance, `predict` gives `missing_label`
    precision : "double" forbids the quicker products that "auto" takes on large input of up to 32 bits
    device : "cuda" runs the products of a fit on a GPU, through CuPy
    solver, store_covariance : scikit-learn's, which make no difference here
    feature_dim : the name or number of the feature dimension, or several; by default the one the labels lack
    ignore_label : a label, or a list of them, whose rows are left out of the fit
    missing : "drop" leaves rows with a missing feature or label out of the fit, and gives them NaN results
    absent_chunks : "fill" reads a chunk that is absent from a zarr store as its fill value

    Attributes
    ----------
    classes_, priors_ : (K,)
    means_ : (K, d)
    xbar_ : (d,) the class means averaged with the priors
    scalings_ : (d, n_components) W, with Wᵀ covariance_ W = I
    temperature_ : what the class scores are divided by; 1 until `calibrate` is called
    eigenvalues_, explained_variance_ratio_ : (n_components,)
    shrinkage_ : the γ that was applied, which a singular Sw makes positive by itself
    rank_, dropped_features_ : the number of directions in use; the features not in use, by name or position
    statistics_ : the `ClassStatistics` of the rows
    """

    method = "lda"

    def __init__(
        self,
        n_components: int | None = None,
        *,
        priors: Any = None,
        shrinkage: float | Literal["auto"] | None = None,
        shrinkage_target: Literal["identity", "diagonal"] = "identity",
        ridge: float = 0.0,
        tol: float | Literal["auto"] = "auto",
        unbiased: bool = False,
        min_eigenvalue: float | None = None,
        criterion: Literal["ratio_trace", "trace_ratio"] = "ratio_trace",
        covariance: Literal["full", "diagonal"] = "full",
        select: int | None = None,
        residual_components: int = 0,
        normalize: bool = False,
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
        self.n_components = n_components
        self.priors = priors
        self.shrinkage = shrinkage
        self.shrinkage_target = shrinkage_target
        self.ridge = ridge
        self.tol = tol
        self.unbiased = unbiased
        self.min_eigenvalue = min_eigenvalue
        self.criterion = criterion
        self.covariance = covariance
        self.select = select
        self.residual_components = residual_components
        self.normalize = normalize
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
        """Fit in one pass.

        Parameters
        ----------
        X : (n, d) features, as an array, a frame, an xarray object, or a path, URL, store or `Input`
        y, sample_weight : (n,) as an array, or as the name of a part of `X`; weights are frequencies
        checkpoint : a folder in which the statistics of each span are kept, so that only what changed is read
        """
        return self._fit_in_one_pass(X, y, sample_weight, checkpoint)

    def transform(self, X: Any) -> Any:
        """(n, n_components) the discriminant scores: lazy for lazy or stored input, and xarray for xarray."""
        return self._result(X, "scores")

    def check_options(self) -> None:
        super().check_options()
        if self.covariance == "diagonal" and (self.residual_components or self.criterion == "trace_ratio"):
            raise InputError('residual_components and the trace ratio need covariance="full".')

    def _solve(self, statistics: ClassStatistics) -> Parts:
        return self._with_residual(statistics, super()._solve(statistics))

    def _with_residual(self, statistics: ClassStatistics, solution: Parts) -> Parts:
        if not (count := self.residual_components):
            return solution
        scalings = solution["scalings"]
        used = np.delete(np.arange(statistics.n_features), solution["dropped"])
        if scalings.shape[1] + count > statistics.n_features:
            raise InputError(
                f"{scalings.shape[1]} components and {count} residual_components are more than the "
                f"{statistics.n_features} features."
            )
        residual = np.zeros((statistics.n_features, count))
        residual[used] = residual_directions(statistics.select(used), scalings[used], count)
        return solution | {"residual": residual}

    @property
    def components_(self) -> Array:
        """(columns of `transform`, d) `scalings_`, with the residual components and any alignment."""
        if "rotation" not in self._solution:
            return read_only(self._unaligned().T)
        return self._remembered(
            "aligned", lambda: read_only((self._unaligned() @ self._solution["rotation"]).T)
        )

    def _unaligned(self) -> Array:
        return (
            np.hstack([self.scalings_, self._solution["residual"]])
            if "residual" in self._solution
            else self.scalings_
        )

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def facts(self) -> dict[str, Any]:
        extras = {
            "residual_components": len(self.components_) - len(self.eigenvalues_),
            "aligned_to": self._solution.get("aligned_to"),
        }
        return super().facts() | {name: value for name, value in extras.items() if value}

    def _why_not_alignable(self, other: object) -> str | None:
        if not isinstance(other, LinearDiscriminantAnalysis):
            return f"it is a {type(other).__name__}, and not a linear model"
        other.require_fitted()
        names = [set(model.feature_names or ()) for model in (self, other)]
        if other.n_features_in_ != self.n_features_in_:
            return f"it has {other.n_features_in_:,} features, and this one {self.n_features_in_:,}"
        if all(names) and (differing := names[0] ^ names[1]):
            return f"the features {sorted(differing)[:10]} are not in both"
        if len(other.components_) != len(self.components_):
            return f"it has {len(other.components_)} components, and this one {len(self.components_)}"
        return None

    def can_align_to(self, other: Model) -> bool:
        return self._why_not_alignable(other) is None

    def align_to(self, other: Model) -> Self:
        """Rotate this model's scores, in place, to agree best with those of `other` on this model's rows.

        Distances between scores, and predictions, do not change. `save` keeps the rotation.
        """
        self.require_fitted()
        if reason := self._why_not_alignable(other):
            raise InputError(f"cannot align to that model: {reason}.")
        if self.covariance == "full":
            self.statistics_.scatter.require_whole("aligning")
        names, other_names = self.feature_names, other.feature_names
        order = columns_named(names, other_names) if names and other_names else slice(None)
        target = other.xbar_[order], other.components_.T[order]
        rotation = best_rotation(self.statistics_, (self.xbar_, self._unaligned()), target)
        return self._amend(rotation=rotation, aligned_to=other.model_id)

    def to_sklearn(self) -> Any:
        """scikit-learn's own `LinearDiscriminantAnalysis`, fitted, with the same results."""
        self.require_fitted()
        return to_sklearn(self)

    def export(
        self, path: Any, *, overwrite: bool = False, storage_options: dict[str, Any] | None = None
    ) -> None:
        """Write an .onnx graph or .npz arrays, which give the same results without this package."""
        self.require_fitted()
        export(self, open_folder(path, storage_options), overwrite)

    def _affine(self, matrix: Array, offsets: Array | float = 0.0, dtype: type = np.float64) -> Rule:
        return Affine(self.xbar_, matrix, offsets, dtype)

    def rule_for(self, result: str, source: Source) -> Rule:
        # A model that records no products was saved when integers had float64 scores, and keeps them.
        is_quick = (
            source.dtype.kind != "f" and allows_float32(source, self.precision) and self.statistics_.products
        )
        if result == "scores" and is_quick:
            return Chain(self.projection(np.float32))
        return super().rule_for(result, source)

    def projection(self, dtype: type) -> Rule:
        rule = self._linear_projection(dtype)
        return Chain(rule, UnitLength(rule.shape[0], dtype), dtype=dtype) if self.normalize else rule

    def _linear_projection(self, dtype: type) -> Rule:
        centre, matrix, statistics = self.xbar_, self.components_.T, self.statistics_
        if dtype is np.float32 and not statistics.scatter.is_factor:
            variances = statistics.scatter.diagonal() / statistics.total_weight
            if (centre**2 @ matrix**2 <= NEAR_THE_ORIGIN**2 * variances @ matrix**2).all():
                return Affine(None, matrix, -centre @ matrix, dtype)
        return Affine(centre, matrix, dtype=dtype)

    @property
    def means_(self) -> Array:
        """(K, d) the class means."""
        return self.statistics_.means

    @property
    def covariance_(self) -> Array:
        """(d, d) the within-class covariance, as regularised; (d,) if it is diagonal."""
        discriminant, scatter = self.discriminant_, self.statistics_.scatter
        kept, added = 1 - discriminant.shrinkage, discriminant.added_scatter
        if self.covariance == "diagonal":
            return read_only((kept * scatter.diagonal() + added) / discriminant.divisor)
        return read_only(with_diagonal_added(kept * scatter.matrix(), added) / discriminant.divisor)

    @property
    def coef_(self) -> Array:
        """(K, d), or (1, d) for two classes: `decision_function` is X @ coef_.T + intercept_."""
        return _as_decision(self.discriminant_.coefficients / self.temperature_)

    @property
    def intercept_(self) -> Array:
        discriminant = self.discriminant_
        return _as_decision(
            (discriminant.offsets - discriminant.coefficients @ self.xbar_) / self.temperature_
        )

    @property
    def loadings_(self) -> Array:
        """(d, n_components) the correlation of each feature with each score, over all the training rows."""
        statistics, products = self.statistics_, self._scatter_with(self.scalings_)
        spread = np.sqrt(np.einsum("dk,dk->k", self.scalings_, products))
        spread[spread == 0] = 1
        feature_spread = np.sqrt(
            np.maximum(statistics.scatter.diagonal(), 0) + column_squares(statistics.between_factor)
        )
        loadings: Array = products / spread / np.where(feature_spread > 0, feature_spread, 1)[:, None]
        return loadings

    def _scatter_with(self, scalings: Array) -> Array:
        """The total scatter between the features and these scores."""
        between = self.statistics_.between_factor
        products: Array = self.statistics_.scatter.times(scalings) + between.T @ (between @ scalings)
        return products

    def inverse_transform(self, X: Any) -> Any:
        """(n, d) the least-squares reconstruction of the features from their scores."""
        self.require_fitted()
        if self.normalize:
            raise InputError(
                "scores of unit length have lost their scale. Set normalize=False for both steps."
            )
        statistics, scalings = self.statistics_, self.components_.T
        options = replace(self.row_options, feature_dim=None)
        source = open_source(X, Request(options=options, feature_dim="component"))
        if source.n_features != scalings.shape[1]:
            raise InputError(
                f"there are {source.n_features} columns of scores, but {scalings.shape[1]} components."
            )
        slopes = regression_on(scalings, self._scatter_with(scalings))
        rule = Affine(
            (statistics.mean - self.xbar_) @ scalings, slopes, statistics.mean, result_dtype(source)
        )
        names = np.arange(self.n_features_in_) if self.feature_names is None else self.feature_names_in_
        return result_of(self, source, "features", rule, (self._fitted_dim or "feature", names))


def _as_decision(by_class: Array) -> Array:
    return read_only(by_class[1:] - by_class[:1] if len(by_class) == 2 else by_class)
