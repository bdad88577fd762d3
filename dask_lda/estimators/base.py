"""What every model does with rows, and what each must state: its passes, its results and its facts."""

import html
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from scipy.sparse import csr_array
from sklearn.base import BaseEstimator

from dask_lda import options
from dask_lda.core.arrays import Array, is_narrow_float
from dask_lda.core.reductions.calibration import Calibrate
from dask_lda.core.reductions.confusion import Choice, CountPredictions, dense_confusion, require_scored
from dask_lda.core.reductions.evaluation import Evaluate, Evaluation
from dask_lda.core.rules.answers import Likeliest, NearPrediction, TopClasses, TopProbabilities, negated_costs
from dask_lda.core.rules.base import Decision, Posterior, Prediction, Rule
from dask_lda.core.rules.gaussians import ClassGaussians, Distance, drift_of
from dask_lda.core.rules.leave_one_out import LeaveOneOut, LeftOutChoice, Removal
from dask_lda.core.statistics import ClassStatistics, in_feature_order
from dask_lda.engine.reduce import reduce_source
from dask_lda.engine.statistics import required_labels
from dask_lda.errors import InputError
from dask_lda.estimators.fitted import Fitted
from dask_lda.outputs.kinds import RESULT_KINDS
from dask_lda.outputs.results import Results, result_of, results_of
from dask_lda.sources.base import Source

if TYPE_CHECKING:
    from dask_lda.estimators.summary import Summary

TOP_RESULTS = ("top_class", "top_probability")
CLASS_RESULTS = ("prediction", "probability", "log_probability", "decision", "mahalanobis", *TOP_RESULTS)

# Every model class that has been defined, users' own included, by its module and name.
MODELS: dict[str, type["Model"]] = {}


def result_dtype(source: Source) -> type:
    return np.float32 if is_narrow_float(source.dtype) else np.float64


def read_only(values: Array) -> Array:
    """For an attribute that is worked out on demand, an edit of which would be lost."""
    view = values.view()
    view.flags.writeable = False
    return view


class Model(Fitted):
    """A classifier that is fitted from class statistics.

    method : its name on the command line and in job files
    passes : over the features. With one, it also fits from statistics, from checkpoints and bit by bit.
    gives : the results that it has for each row, of which the first is a job's default
    per_class : whether it needs each class's scatter
    maps_features : whether its statistics are of other features than the input's
    """

    method: ClassVar[str]
    gives: ClassVar[tuple[str, ...]] = CLASS_RESULTS

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        MODELS[f"{cls.__module__}.{cls.__qualname__}"] = cls

    @abstractmethod
    def class_scores(self) -> Rule:
        """The logarithm of each class's posterior, up to a constant for each row, in float64."""

    def _gaussians(self) -> ClassGaussians:
        raise InputError(f"a {type(self).__name__} has no Gaussians to measure distances by.")

    def _removal(self) -> Removal:
        raise InputError(f"a {type(self).__name__} cannot leave a row out.")

    def _feature_map(self) -> Rule | None:
        return None

    def facts(self) -> dict[str, Any]:
        """What a summary or a report says of the fitted model, beside its statistics."""
        facts = {"rank": self.rank_, "dropped_features": self.dropped_features_}
        if self._solved_with.select is not None:
            names = np.array(self.feature_names or range(self.n_features_in_))
            facts = {"rank": self.rank_, "selected_features": np.delete(names, self.dropped_positions)}
        return facts | ({} if self.temperature_ == 1 else {"temperature": self.temperature_})

    def class_facts(self) -> dict[str, Array]:
        """The same, for each class."""
        return {}

    def summary(self) -> "Summary":
        """The tests, coefficients and means, as frames that print together. No data is read."""
        from dask_lda.estimators.summary import Summary

        self.require_fitted()
        return Summary(self)

    # Rules

    @property
    def gaussians(self) -> ClassGaussians:
        return self._remembered("gaussians", self._gaussians)

    def _choice(self, labels: Array, allow_missing: bool = False) -> Prediction:
        scores = self.class_scores()
        if self.costs is not None:
            scores = negated_costs(scores, self.temperature_, self.answering_options()["costs"])
        return Prediction(scores, labels, allow_missing)

    def _distance(self, dtype: type) -> Distance:
        return Distance(self._choice(self.classes_), self.gaussians, dtype, self._feature_map())

    def prediction_rule(self, labels: Array | None = None, allow_missing: bool = False) -> Prediction:
        """What `predict` does. Without `labels`, it gives each class's position."""
        labels = np.arange(len(self.classes_)) if labels is None else labels
        if self.max_distance is None:
            return self._choice(labels, allow_missing)
        return NearPrediction(self._distance(float), self.answering_options()["max_distance"], labels)

    def rule_for(self, result: str, source: Source) -> Rule:
        dtype = result_dtype(source)
        if result == "prediction":
            return self.prediction_rule(self.classes_, self.missing == "drop")
        if result == "mahalanobis":
            return self._distance(dtype)
        if result == "decision":
            return Decision(self.class_scores(), dtype, self.temperature_)
        return Posterior(self.class_scores(), dtype, self.temperature_, result == "log_probability")

    def _top_rules(self, count: int, source: Source) -> dict[str, Rule]:
        options.count().require("the number of top classes", count)
        if count > len(self.classes_):
            raise InputError(f"cannot give the top {count} classes: there are only {len(self.classes_)}.")
        likeliest = Likeliest(self.class_scores(), self.temperature_, count)
        return {
            "top_class": TopClasses(likeliest, self.classes_, self.missing == "drop"),
            "top_probability": TopProbabilities(likeliest, result_dtype(source)),
        }

    def _leaving_out(self, dtype: type) -> LeaveOneOut:
        if self.maps_features or self.select is not None:
            raise InputError(
                "leaving one row out would flatter this model, whose landmarks or features were chosen with "
                "that row. Use held-out rows, or LinearDiscriminantAnalysisCV."
            )
        return LeaveOneOut(
            self.gaussians, self._removal(), self.temperature_, self.row_options, np.dtype(dtype)
        )

    # Results

    def require_results(self, names: Sequence[str]) -> None:
        for name in names:
            options.choice(*RESULT_KINDS).require("the result", name)
            if name not in self.gives:
                raise InputError(f'a {type(self).__name__} gives no {name}. Ask for "{self.gives[0]}".')

    def results(self, X: Any, names: Sequence[str], top: int | None = None) -> Results:
        """Several results that share one read of `X` when they are computed or written together.

        The names are among "scores", "prediction", "probability", "log_probability", "decision",
        "mahalanobis", "top_class" and "top_probability". The last two are of the `top` classes, by default 5.
        """
        self.require_fitted()
        self.require_results(names := [names] if isinstance(names, str) else names)
        source = self.open(X)
        tops = self._top_rules(min(5, len(self.classes_)) if top is None else top, source)
        return results_of(
            self, source, {name: tops.get(name) or self.rule_for(name, source) for name in names}
        )

    def _result(self, X: Any, name: str) -> Any:
        self.require_fitted()
        source = self.open(X)
        return result_of(self, source, name, self.rule_for(name, source))

    def predict(self, X: Any) -> Any:
        """The likeliest class, or with `costs` the cheapest.

        A row beyond `max_distance`, or an incomplete one under missing="drop", gets `missing_label`.
        """
        return self._result(X, "prediction")

    def predict_proba(self, X: Any) -> Any:
        """(n, K) the posterior probability of each class."""
        return self._result(X, "probability")

    def predict_log_proba(self, X: Any) -> Any:
        """(n, K) the logarithm of `predict_proba`, which does not underflow."""
        return self._result(X, "log_probability")

    def predict_top(self, X: Any, k: int = 5) -> Results:
        """The k likeliest classes in order, and their probabilities, each (n, k). No n × K array is made."""
        return self.results(X, TOP_RESULTS, k)

    def decision_function(self, X: Any) -> Any:
        """(n, K) log posteriors up to a constant; for two classes, (n,) the log odds of the second."""
        return self._result(X, "decision")

    def mahalanobis(self, X: Any) -> Any:
        """(n,) the distance, not squared, from the mean of the predicted class, in all `rank_` directions."""
        return self._result(X, "mahalanobis")

    def leave_one_out(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """(n, K) the posteriors of each training row, had it been left out. Give the rows of the fit.

        The priors, and what regularisation adds, stay those of all the rows. Rows that took no part get NaN.
        """
        self.require_fitted()
        source = self.open(X, required_labels(X, y), sample_weight, every_row=True)
        rule = self._leaving_out(result_dtype(source))
        return result_of(self, source, "leave_one_out", rule, ("class", self.classes_))

    @property
    def missing_label(self) -> Any:
        """What `predict` gives for a row that gets no class. It is none of the classes."""
        self.require_fitted()
        return Prediction(self.class_scores(), self.classes_, allow_missing=True).fill

    # Measures

    def evaluate(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, leave_one_out: bool = False
    ) -> Evaluation:
        """The accuracy and other measures, in one pass, on the rows that a fit would use.

        With `leave_one_out`, they are the rows of the fit, and each is predicted by the model of the others.
        """
        self.require_fitted()
        if leave_one_out and self.max_distance is not None:
            raise InputError("leave_one_out rejects no rows. Set max_distance=None.")
        costs = self.answering_options().get("costs")
        choice: Choice = (
            LeftOutChoice(self._leaving_out(float), costs) if leave_one_out else self.prediction_rule()
        )
        source, counting = self.open_labelled(X, y, sample_weight), CountPredictions([choice], self.classes_)
        evaluation = reduce_source(source, Evaluate(counting), "scoring", choice.working_width)
        require_scored(evaluation.counts, self.classes_)
        if leave_one_out and not np.allclose(
            evaluation.counts.sum(axis=1)[:-1], self.statistics_.counts, 1e-9, 0
        ):
            raise InputError(
                "the classes of these rows are not of the sizes that the model was fitted on. "
                "Give leave_one_out the rows, labels and weights of the fit."
            )
        return evaluation

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The accuracy, in one pass, on the rows that a fit would use."""
        return self.evaluate(X, y, sample_weight).accuracy

    def confusion_matrix(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        """(K, K) true classes down and predicted across. Unknown labels and rejected rows are left out."""
        return dense_confusion(self.evaluate(X, y, sample_weight).counts[:-1, : len(self.classes_)])

    def count_predictions(
        self, X: Any, y: Any, sample_weight: Any = None, rules: Sequence[Rule] = ()
    ) -> list[csr_array]:
        """A confusion matrix, with a last row for unknown labels, for each rule or else for the model."""
        self.require_fitted()
        source, rules = self.open_labelled(X, y, sample_weight), rules or [self.prediction_rule()]
        width = max(rule.working_width for rule in rules)
        counts = reduce_source(source, CountPredictions(rules, self.classes_), "scoring", width)
        require_scored(counts[0], self.classes_)
        return counts

    def calibrate(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Set `temperature_` so that the mean confidence in these held-out rows is the accuracy on them.

        It divides the class scores, so the likeliest class stays. This takes one pass.
        """
        self.require_fitted()
        source = self.open_labelled(X, y, sample_weight)
        calibrate = Calibrate(self.class_scores(), self.classes_)
        totals = reduce_source(source, calibrate, "calibration", 16 * calibrate.scores.working_width)
        return self._amend(temperature=calibrate.temperature(totals))

    def drift(self, statistics: ClassStatistics) -> float:
        """How far some rows are from the model, from their statistics: near 1 for rows like its own.

        It is r or 1/r, whichever is more, where r is their mean squared Mahalanobis distance from the model's
        means of their classes, over `rank_`. Classes that the model lacks are left out.
        """
        squares, weight = self.spread(statistics)
        if not weight:
            raise InputError(
                f"none of the classes {statistics.classes[:10].tolist()} is one of the model's, "
                f"{self.classes_[:10].tolist()}."
            )
        return drift_of(squares, weight)

    def spread(self, statistics: ClassStatistics) -> tuple[float, float]:
        """The sum and the weight whose ratio is the r of `drift`. Unlike that, they add up over parts."""
        self.require_fitted()
        if not isinstance(statistics, ClassStatistics):
            raise InputError(
                f"expected ClassStatistics, but got {type(statistics).__name__}. Use class_statistics."
            )
        if self.maps_features:
            raise InputError(
                f"a {type(self).__name__} has no drift, since its Gaussians are of other features."
            )
        return self.gaussians.spread(in_feature_order(self.statistics_, statistics))

    def can_align_to(self, other: "Model") -> bool:
        return False

    def align_to(self, other: "Model") -> Self:
        raise InputError(f"a {type(self).__name__} cannot be aligned: only linear models can.")

    def export(
        self, path: Any, *, overwrite: bool = False, storage_options: dict[str, Any] | None = None
    ) -> None:
        raise InputError(f"a {type(self).__name__} cannot be exported: only linear models can.")

    # For notebooks

    def _repr_html_inner(self) -> str:
        """A notebook shows scikit-learn's diagram before the fit, and what was found after it."""
        if not self.__sklearn_is_fitted__() or self._unsolved is not None:
            has_secret = repr(self) != BaseEstimator.__repr__(self)
            return f"<pre>{html.escape(repr(self))}</pre>" if has_secret else str(super()._repr_html_inner())
        from dask_lda.report.display import model_html

        return model_html(self)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_inner()}
