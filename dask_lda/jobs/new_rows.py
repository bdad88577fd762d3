"""Which rows are new since the last run, and how far they are from its model.

A summary holds marks of the spans, files and partitions that its run read. The spans with a new mark of each
kind are judged alone, or old days whose labels came late would dilute a bad day. So are those of each night
that was stopped.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dask_lda.core.kernel.accumulate import Summarise
from dask_lda.core.row_selection import RowOptions, select_rows
from dask_lda.core.rows import RowBlock
from dask_lda.core.rules.base import Prediction
from dask_lda.core.rules.gaussians import drift_of
from dask_lda.core.statistics import ClassStatistics
from dask_lda.engine.progress import stage
from dask_lda.engine.reduce import plan_reduction, reduce_plan
from dask_lda.engine.scheduling import Scheduler
from dask_lda.errors import InputError
from dask_lda.estimators.base import Model
from dask_lda.jobs.planning import STAGE_SPANS, JobPlan, StageInput
from dask_lda.jobs.runs import STOPPED
from dask_lda.sources.base import Plan, SpanSize
from dask_lda.sources.opening import open_source
from dask_lda.sources.tables.source import TableSource
from dask_lda.stores.digest import digest
from dask_lda.stores.manifest import put_json, read_note

Facts = dict[str, Any]
Marks = Mapping[str, Sequence[str]]  # of each kind, one for each span

SEEN = "seen"  # in a summary, what the next run needs to tell its new rows
APART = "apart"  # the figures of further groups of rows, which the checks judge too
MARK_DIGITS = 12
LEAST_SCREENED = 30  # fewer rows tell little of their variance


def of_new_rows(plan: JobPlan, model: Model, rows: StageInput, last: Facts) -> Facts:
    """The figures are those of all the fit's new spans, whose statistics lie in the checkpoints."""
    whole, before = model.statistics_, plan.last_model
    if not rows.has_versions:
        return {} if plan.last is None else _under(before, whole)
    fitted, chunks = _marks("fit", plan.statistics.spans, plan.statistics.planned.plan), _chunks(plan, rows)
    projected = _marks("project", plan.projection.spans, plan.projection.plan) if plan.projection else {}
    listed = {kind: " ".join(dict.fromkeys(marks)) for kind, marks in {**fitted, **projected}.items()}
    facts: Facts = {SEEN: {"marks": listed, "chunks": len(chunks), "digest": digest(chunks)}}
    if plan.last is None:
        return facts

    new, *groups = _groups(plan, fitted, last) or [()]
    facts[APART] = [_under(before, plan.statistics.of_spans(group)) for group in groups]
    if before is not None and plan.projection is not None:
        facts[APART] += _screened(before, plan.projection, groups_to_screen(plan))
    if not new:
        return facts | {"new_rows": 0}
    # Rows that are appended to an array share a span with old ones, which would dilute their drift.
    seen = last.get(SEEN, {})
    has_grown = seen.get("chunks") and seen["digest"] == digest(chunks[: seen["chunks"]])
    if has_grown and before is not None and whole.n_rows > before.statistics_.n_rows:
        return facts | _under(before, whole, without=before.statistics_)
    is_all = len(new) == len(plan.statistics.spans)
    return facts | _under(before, whole if is_all else plan.statistics.of_spans(new))


def groups_to_screen(plan: JobPlan) -> list[tuple[int, ...]]:
    """The numbers of the spans of the projection that `max_drift` reads, in groups."""
    if "max_drift" not in plan.job.limits or plan.last is None or (rows := plan.projection) is None:
        return []
    return _groups(plan, _marks("project", rows.spans, rows.plan), plan.last.facts())


def note_stopped(plan: JobPlan, facts: Facts) -> None:
    old = _marks_in({} if plan.last is None else plan.last.facts())
    new = _marks_in(facts) - old
    nights = [new.intersection(night) for night in read_note(plan.runs.state, STOPPED) or ()]
    tonight = new.difference(*nights)
    nights += [tonight.intersection(text.split()) for text in facts.get(SEEN, {}).get("marks", {}).values()]
    put_json(plan.runs.state, STOPPED, [sorted(night) for night in nights if night])


def _marks(stage_name: str, spans: Sequence[str], plan: Plan) -> Marks:
    kinds = {"spans": spans, "pieces": plan.pieces, "partitions": [*map(str, plan.partitions)]}
    return {
        f"{stage_name} {kind}": [digest(stage_name, each)[:MARK_DIGITS] for each in names]
        for kind, names in kinds.items()
    }


def _marks_in(facts: Facts) -> set[str]:
    return {mark for text in facts.get(SEEN, {}).get("marks", {}).values() for mark in text.split()}


def _groups(plan: JobPlan, marks: Marks, last: Facts) -> list[tuple[int, ...]]:
    """The numbers of all the new spans, and then those of each group of them that is judged alone."""
    new = {mark for each in marks.values() for mark in each} - _marks_in(last)
    nights = [new.intersection(night) for night in read_note(plan.runs.state, STOPPED) or ()]
    groups = (
        tuple(number for number, mark in enumerate(each) if mark in wanted)
        for wanted in (new, *nights)
        for each in marks.values()
    )
    return [*filter(None, dict.fromkeys(groups))]


def _chunks(plan: JobPlan, rows: StageInput) -> list[str]:
    """The identities of an array's features, in small runs, but for the last, which an append rewrites."""
    if isinstance(rows.source, TableSource):  # whose spans end with its files
        return []
    features = open_source(plan.job.location_of(plan.job.input), plan.request)
    return (features.plan(SpanSize(1, most_spans=2**14)).identities() or [])[:-1]


def _under(model: Model | None, rows: ClassStatistics, without: ClassStatistics | None = None) -> Facts:
    """The figures of some rows under a model, which may be lost or be of other features."""
    n_rows, total = rows.n_rows, rows.total_weight
    if without is not None:
        n_rows, total = n_rows - without.n_rows, total - without.total_weight
    if total <= 0:  # that none has a label yet is ordinary, but not that none has features
        return {"new_rows": 0} | ({"drift": math.nan} if rows.left_out.get("missing_feature") else {})
    facts: Facts = {"new_rows": n_rows, "drift": math.nan, "new_class_share": math.nan}
    if model is None:
        return facts
    try:
        squares, known = np.subtract(model.spread(rows), (0, 0) if without is None else model.spread(without))
    except InputError:
        return facts
    facts["new_class_share"] = max(0, round(float(1 - known / total), 9))
    if facts["new_class_share"] < 1:
        facts["drift"] = float(drift_of(squares, known))
    return facts


@dataclass(frozen=True, repr=False)
class SummariseAsPredicted:
    """The reduction to the statistics of rows without labels, in the classes that a model gives them."""

    prediction: Prediction
    summarise: Summarise

    def reduce(self, blocks: Iterable[RowBlock]) -> ClassStatistics:
        labelled = (replace(block, labels=self.prediction.apply(block, True)) for block in blocks)
        return self.summarise.reduce(select_rows(block, RowOptions(missing="drop")) for block in labelled)

    def merge(self, parts: Sequence[ClassStatistics]) -> ClassStatistics:
        return self.summarise.merge(parts)

    def memory(self, n_rows: float) -> float:
        return self.summarise.memory(n_rows)


def _screened(model: Model, rows: StageInput, groups: Sequence[Sequence[int]]) -> Iterator[Facts]:
    """The rows that are to be projected may have no labels yet, and then the fit never sees them."""
    source, fitted = rows.source, model.statistics_
    if not groups or (source.n_features, source.feature_names) != (fitted.n_features, fitted.feature_names):
        return  # with other features, the fit's own new rows fail the check
    summarise = replace(model.summarise(source), quick_rows=0)  # float64 never reads a span twice
    reduction = SummariseAsPredicted(Prediction(model.class_scores(), model.classes_, False), summarise)
    planned = plan_reduction(source, reduction, size=STAGE_SPANS)
    scheduler = planned.within_memory(Scheduler.current(source.is_local))
    for group in groups:
        with stage("checking", round((source.n_bytes or 0) * len(group) / len(rows.spans))):
            spans = replace(planned.plan, spans=[planned.plan.spans[number] for number in group])
            statistics = reduce_plan(scheduler, spans, reduction, "checking")
        yield {"drift": _least_drift(model, statistics)}


def _least_drift(model: Model, rows: ClassStatistics) -> float | None:
    """Rows are no nearer to their true classes than to the predicted, nor vary more in them than in all."""
    if rows.n_rows < LEAST_SCREENED:
        return None if rows.n_rows or not rows.left_out.get("missing_feature") else math.nan
    squares, weight = model.spread(rows)
    usual = model.statistics_.scatter.diagonal() / model.statistics_.total_weight
    found = (rows.scatter.diagonal() + rows.counts @ (rows.means - rows.mean) ** 2) / weight
    variance = np.mean(found[usual > 0] / usual[usual > 0])
    return float(max(squares / weight, 1 / variance, 1)) if variance > 0 else math.inf
