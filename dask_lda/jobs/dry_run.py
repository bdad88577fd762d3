"""What a job would read, and what of it is done."""

import os
from typing import Any

import numpy as np

from dask_lda.core.reductions.confusion import CountPredictions
from dask_lda.engine.apply import plan_results
from dask_lda.engine.reduce import plan_reduction
from dask_lda.engine.scheduling import Pass
from dask_lda.estimators.base import Model
from dask_lda.jobs.new_rows import groups_to_screen
from dask_lda.jobs.planning import STAGE_SPANS, JobPlan, StageInput, planned
from dask_lda.jobs.runs import OUTPUTS, Run
from dask_lda.outputs.contents import Contents
from dask_lda.outputs.parquet import count_parts
from dask_lda.outputs.slabs import slabs_of
from dask_lda.outputs.zarr_writer import count_chunks
from dask_lda.stores.folder import Folder


def plan_job(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Check a job file against its inputs, and give the tasks, bytes and memory of each stage.

    Bytes are those of the decoded features; None where only reading would tell.
    """
    with planned(path) as plan:
        return _describe_job(plan)


def _describe_job(plan: JobPlan) -> dict[str, Any]:
    model = plan.known_model()
    run, is_finished, reusable = plan.target(model and plan.run_key(model))
    stages = {}
    if plan.training is not None:
        stages["fit"] = _describe_fit(plan, plan.training, model is not None)
    if plan.evaluation is not None:
        stages["evaluate"] = _describe_evaluation(plan, plan.evaluation, model)
    if (rows := plan.projection) is not None:
        if not is_finished and (n_spans := sum(map(len, groups_to_screen(plan)))):
            screening = plan_reduction(rows.source, plan.estimator.summarise(rows.source), size=STAGE_SPANS)
            n_bytes = rows.source.n_bytes and rows.source.n_bytes * n_spans // screening.n_tasks
            stages["check"] = _describe(screening, 0, n_spans) | {"bytes_to_read": n_bytes}
        if model is None:  # a new one changes every chunk; its results may be as wide as the features
            row_bytes = rows.source.n_features * rows.source.dtype.itemsize
            stages["project"] = _describe(plan_results(rows.source, row_bytes), False)
        else:
            stages["project"] = _describe_projection(
                plan, plan.contents(model, rows), run, is_finished, reusable
            )
    sizes, latest = [stage["bytes_to_read"] for stage in stages.values()], plan.runs.latest()
    return {
        "status": "unchanged" if is_finished and run == latest else "would publish",
        "run": run.name,
        "latest": latest and latest.name,
        **stages,
        "bytes_to_read": None if None in sizes else sum(sizes),
        "memory_per_thread": max((stage["memory_per_thread"] for stage in stages.values()), default=0),
    }


def _describe_fit(plan: JobPlan, rows: StageInput, is_known: bool) -> dict[str, Any]:
    source, reduction = rows.source, plan.estimator.summarise(rows.source)
    if plan.checkpoints is None:
        return _describe(plan_reduction(source, reduction), is_known, n_passes=plan.estimator.passes)
    return _describe(plan.statistics.planned, is_known or len(plan.statistics.done))


def _describe_evaluation(plan: JobPlan, rows: StageInput, model: Model | None) -> dict[str, Any]:
    """Before the fit, its rules and classes are not known."""
    rules, classes = ([], np.empty(0)) if model is None else ([model.class_scores()], model.classes_)
    width = max((rule.working_width for rule in rules), default=0)
    planned = plan_reduction(rows.source, CountPredictions(rules, classes), width)
    return _describe(planned, model is not None and plan.known_measures(model, rows) is not None)


def _describe_projection(
    plan: JobPlan, contents: Contents, run: Run, is_finished: bool, reusable: Folder | None
) -> dict[str, Any]:
    output, planned = plan.job.output, contents.layers[plan.results[0]].planned
    folder, n_tasks, n_done = run.part(OUTPUTS[output.format]), planned.n_tasks, 0
    if output.format == "zarr":
        n_tasks, n_done = count_chunks(contents, folder, reusable)
    elif output.format == "parquet":
        n_tasks, n_done = count_parts(slabs_of(contents, output.vectors), folder, reusable)
    return _describe(planned, is_finished or n_done, n_tasks)


def _describe(
    planned: Pass, done: int | bool, n_tasks: int | None = None, n_passes: int = 1
) -> dict[str, Any]:
    """`done` is a number of tasks, or True for all. Tasks are taken to be of one size."""
    n_tasks = planned.n_tasks if n_tasks is None else n_tasks
    n_done = n_tasks if done is True else int(done)
    n_bytes = 0 if n_done == n_tasks else planned.source.n_bytes
    return {
        "tasks": n_tasks,
        "done": n_done,
        "bytes_to_read": n_bytes and n_passes * n_bytes * (n_tasks - n_done) // n_tasks,
        "memory_per_thread": planned.memory,
    }
