"""Linear discriminant analysis that chooses its shrinkage by cross-validation."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal, Self

import numpy as np
from scipy.sparse import csr_array

from dask_lda.core.arrays import Array
from dask_lda.core.reductions.confusion import dense_confusion
from dask_lda.core.reductions.cross_validation import ScoreFolds
from dask_lda.core.reductions.evaluation import Evaluation
from dask_lda.core.reductions.folds import MOST_FOLDS, FoldAssignment, SummariseFolds
from dask_lda.core.reductions.runs import find_runs
from dask_lda.core.solvers.linear import require_classes, require_component_limit, solve
from dask_lda.core.statistics import merge
from dask_lda.engine.progress import stage
from dask_lda.engine.reduce import reduce_source
from dask_lda.errors import InputError, TooLargeError
from dask_lda.estimators.fitted import solving
from dask_lda.estimators.linear import LinearDiscriminantAnalysis
from dask_lda.options import SHRINKAGES, FeatureDim
from dask_lda.sources.base import Source
from dask_lda.stores.parts import Parts


class LinearDiscriminantAnalysisCV(LinearDiscriminantAnalysis):
    """Cross-validate any number of shrinkages exactly in two passes, and keep the best.

    Parameters
    ----------
    shrinkages : the values of `shrinkage` to try; of those that tie, the first wins
    cv : a number of folds; or each row's fold, as an array or a name, where −1 is never held out
    scoring : what the scores are, and so what the setting is chosen by
    shuffle : deal neighbouring rows into different folds, instead of cutting each class's rows into runs
    random_state : the seed of shuffled or hashed folds, which are the same for any chunking
    others : as for `LinearDiscriminantAnalysis`

    Attributes
    ----------
    cv_scores_ : (folds, settings) held-out accuracy; a class missing from a training fold counts as wrong
    best_index_, best_score_, shrinkage_ : the setting with the best mean over the folds
    confusion_matrix_ : (K, K) its held-out predictions, true classes down and predicted across
    component_counts_, component_scores_ : its mean accuracy by the Gaussian rule in the first k components
    others : those of `LinearDiscriminantAnalysis`, fitted on all rows
    """

    method, passes = "cv", 2

    def __init__(
        self,
        n_components: int | None = None,
        *,
        shrinkages: Sequence[float | Literal["auto"] | None] = SHRINKAGES,
        cv: Any = 5,
        scoring: Literal["accuracy", "balanced_accuracy"] = "accuracy",
        shuffle: bool = False,
        random_state: int | None = 0,
        priors: Any = None,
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
        feature_dim: FeatureDim = None,
        ignore_label: Any = None,
        missing: Literal["raise", "drop"] = "raise",
        absent_chunks: Literal["raise", "fill"] = "raise",
    ) -> None:
        self.n_components = n_components
        self.shrinkages = shrinkages
        self.cv = cv
        self.scoring = scoring
        self.shuffle = shuffle
        self.random_state = random_state
        self.priors = priors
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
        self.feature_dim = feature_dim
        self.ignore_label = ignore_label
        self.missing = missing
        self.absent_chunks = absent_chunks

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Self:  # type: ignore[override]
        """Fit in two passes. Rows of one group, given as an array or a name, stay in one fold."""
        source, assignment = self._assign_folds(
            self.open_for_fit(X, y, sample_weight, groups), groups is not None
        )
        settings = [self._solve_options(shrinkage=shrinkage) for shrinkage in self.shrinkages]
        by_fold = SummariseFolds(self.summarise(source), assignment)
        found = reduce_source(source, by_fold, "statistics")
        with stage("solve"), solving(source.n_features, are_many=True) as each:
            whole = merge([*found.parts.values(), found.rest])
            require_component_limit(self.n_components, require_classes(whole), whole.n_features)
            scoring = ScoreFolds.prepare(
                *by_fold.finish(found), whole, settings, self.scoring != "accuracy", each
            )
        scores = reduce_source(source, scoring, "scoring", len(scoring.models[0].directions))

        accuracy = scores.right / scores.totals[:, None, None]
        best, n_classes = int(np.round(accuracy[:, :, -1].mean(axis=0), 12).argmax()), len(whole.classes)
        confusion = scores.confusions[best * n_classes : (best + 1) * n_classes].tocoo()
        validation = {
            "best_index": best,
            "cv_scores": accuracy[:, :, -1],
            "component_counts": np.array(scoring.component_counts),
            "component_scores": accuracy[:, best].mean(axis=0),
            "confusion": np.column_stack([*confusion.coords, confusion.data]),
        }
        with stage("solve"), solving(source.n_features):
            return self.restore(
                whole, self._with_residual(whole, vars(solve(whole, settings[best]))) | validation
            )

    def check_options(self) -> None:
        super().check_options()
        if isinstance(self.cv, Integral) and int(self.cv) > MOST_FOLDS:
            raise TooLargeError(f"cv is {self.cv:,}, but the limit is {MOST_FOLDS:,} folds.")

    def open_for_fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Source:
        has_folds = not isinstance(self.cv, Integral)
        if has_folds and groups is not None:
            raise InputError("cv already gives each row its fold, so groups cannot be used as well.")
        return super().open_for_fit(X, y, sample_weight, self.cv if has_folds else groups).repeatable()

    def _assign_folds(self, source: Source, has_groups: bool) -> tuple[Source, FoldAssignment]:
        if not isinstance(self.cv, Integral):
            return source, FoldAssignment("table", 0)
        n_folds = int(self.cv)
        if has_groups:
            return source, FoldAssignment("hash", n_folds, self._seed())
        source = source.numbered()
        dealing = FoldAssignment("dealing", n_folds, self._seed(), label_position=source.label_position)
        if self.shuffle:
            return source, dealing
        # Rows that are dropped for their features must not count, or a fold might be all of such rows.
        labels = source if self.missing == "drop" else source.labels_only()
        runs = find_runs(
            lambda counting: reduce_source(labels, counting, "folds"),
            source.n_rows or 1,
            n_folds,
            source.label_position,
        )
        return source, replace(dealing, by="runs", runs=runs)

    def _adopt(self, solution: Parts) -> None:
        super()._adopt(solution)
        self.best_index_, self.cv_scores_ = solution["best_index"], solution["cv_scores"]
        self.component_counts_ = solution["component_counts"]
        self.component_scores_ = solution["component_scores"]
        self.best_score_ = float(self.cv_scores_[:, self.best_index_].mean())

    def facts(self) -> dict[str, Any]:
        measures = self.held_out().facts()
        return super().facts() | {
            "scoring": self.scoring,
            "shrinkages": list(self.shrinkages),
            "accuracy_by_shrinkage": self.cv_scores_.mean(axis=0),
            "component_counts": self.component_counts_,
            "accuracy_by_components": self.component_scores_,
            "accuracy_by_fold": self.cv_scores_[:, self.best_index_],
            **{name: measures[name] for name in ("accuracy", "balanced_accuracy", "kappa")},
            self.scoring: self.best_score_,
        }

    @property
    def confusion_matrix_(self) -> Array:
        return dense_confusion(self.held_out_counts())

    def held_out(self) -> Evaluation:
        """The measures of the best setting's held-out predictions, which are the likeliest classes."""
        return Evaluation(self.classes_, self.held_out_counts())

    def held_out_counts(self) -> csr_array:
        rows, columns, weights = self._solution["confusion"].T
        return csr_array((weights, (rows.astype(int), columns.astype(int))), (len(self.classes_),) * 2)

    def _saved_options(self) -> dict[str, Any]:
        given = super()._saved_options()
        return given if isinstance(self.cv, Integral | str) else given | {"cv": len(self.cv_scores_)}
