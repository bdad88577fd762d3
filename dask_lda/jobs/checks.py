"""The figures of a run, their change from the last run, and the checks that may stop it.

A figure is absent where there is nothing to measure, as in a first run, and then passes its check.
It is NaN where it should be known but cannot be, and then fails.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from dask_lda.core.reductions.confusion import CountPredictions, accuracy_of, require_scored
from dask_lda.core.reductions.evaluation import Evaluate, Evaluation
from dask_lda.engine.reduce import reduce_source
from dask_lda.estimators.base import Model
from dask_lda.estimators.fisher import FisherModel
from dask_lda.jobs.new_rows import APART, Facts, of_new_rows
from dask_lda.jobs.planning import LEFT_OUT, JobPlan, StageInput
from dask_lda.jobs.runs import ACCURACY
from dask_lda.report.summary import describe, describe_evaluation
from dask_lda.stores.digest import digest
from dask_lda.stores.manifest import put_json

COMPARED = (
    "rows",
    "new_rows",
    "accuracy",
    "balanced_accuracy",
    "kappa",
    "projected_accuracy",
    "drift",
    "new_class_share",
)
LARGEST_CONFUSION = 100
UNMEASURED = {"drift": " (their features are missing, all alike or other ones; or their classes are unknown)"}


def measure(plan: JobPlan, model: Model) -> Facts:
    """What a run's summary says of its model."""
    last = {} if plan.last is None else plan.last.facts()
    facts: Facts = describe(model) | {"last_run": plan.last and plan.last.name}
    is_aligned = last.get("model", "") in (facts.get("aligned_to"), model.model_id)
    facts["aligned_to"] = facts["last_run"] if is_aligned else None
    if plan.job.evaluate is not None:
        facts |= {"accuracy_on": plan.accuracy_on}
        facts |= _of_folds(model) if plan.evaluation is None else _of_rows(plan, model, plan.evaluation)
        if "accuracy" in last and last.get("accuracy_on") == plan.accuracy_on:
            facts["accuracy_drop"] = last["accuracy"] - facts["accuracy"]
    if plan.training is not None and not model.maps_features:
        facts |= of_new_rows(plan, model, plan.training, last)
    both = [name for name in COMPARED if None not in (facts.get(name), last.get(name))]
    return facts | {"change": {name: facts[name] - last[name] for name in both if math.isfinite(facts[name])}}


def judge(facts: Facts, limits: Mapping[str, float]) -> Facts:
    """The facts with their `checks`, and with null for the numbers that JSON cannot hold."""
    known = {name: _finite(value) for name, value in facts.items()}
    checks, groups = {}, known.pop(APART, ())
    for name, limit in limits.items():
        bound, _, figure = name.partition("_")
        values = [each[figure] for each in (facts, *groups) if each.get(figure) is not None]
        # A number that fails tells more than one that cannot be measured.
        too_high = [value for value in values if limit < value < math.inf]
        value = float(np.max(too_high or values)) if values else None
        passed = value is None or (value >= limit if bound == "min" else value <= limit)
        checks[name] = {"figure": figure, "value": _finite(value), "limit": limit, "passed": passed}
    return known | {"checks": checks}


def _finite(value: object) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def failures(facts: Facts) -> list[str]:
    reasons = []
    for name, check in facts["checks"].items():
        what, value = check["figure"].replace("_", " "), check["value"]
        what += f" on the {facts.get('accuracy_on')}" if "accuracy" in what else " of the new rows"
        side = "below" if name.startswith("min") else "above"
        why = UNMEASURED.get(check["figure"], "")
        state = f"cannot be measured{why}, for" if value is None else f"is {value:.6g}, {side}"
        reasons += [f"the {what} {state} the {name} of {check['limit']:g}"] * (not check["passed"])
    return reasons


def _tables(evaluation: Evaluation) -> Facts:
    tables = describe_evaluation(evaluation)
    if len(evaluation.classes) > LARGEST_CONFUSION:  # every later run reads the summaries that are kept
        tables.pop("confusion_matrix", None)
    return tables


def _of_folds(model: Model) -> Facts:
    by_count = dict(zip(model.component_counts_.tolist(), model.component_scores_.tolist(), strict=True))
    projected = by_count.get(len(model.eigenvalues_)) if model.scoring == "accuracy" else None
    facts = _tables(model.held_out())
    return facts | {"projected_accuracy": math.nan if projected is None else projected}


def _of_rows(plan: JobPlan, model: Model, rows: StageInput) -> Facts:
    """In one pass, which a rerun need not repeat."""
    if (facts := plan.known_measures(model, rows)) is not None:
        return facts
    rules = [model.prediction_rule(), *([model.projected_scores()] if isinstance(model, FisherModel) else [])]
    if plan.accuracy_on == LEFT_OUT:
        evaluation = model.evaluate(rows.source, leave_one_out=True)
    else:
        evaluate = Evaluate(CountPredictions(rules, model.classes_))
        width = max(r.working_width for r in rules)
        evaluation = reduce_source(model.open_labelled(rows.source, None), evaluate, "scoring", width)
        require_scored(evaluation.counts, model.classes_)
    facts = evaluation.facts() | _tables(evaluation)
    if evaluation.others:
        facts["projected_accuracy"] = accuracy_of(evaluation.others[0])
    put_json(plan.runs.state, ACCURACY, {digest(model.model_id, rows.identity, plan.accuracy_on): facts})
    return facts
