"""A job file as a Prefect flow. It needs the `prefect` extra.

python pipelines/prefect_flow.py pipelines/nightly.toml                       # once
python pipelines/prefect_flow.py pipelines/nightly.toml --cron "0 2 * * *"    # every night
"""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click
from distributed import Client
from prefect import State, flow, serve, task

import dask_lda


def may_pass(_task: Any, _run: Any, state: State[Any]) -> bool:
    """Bad input or a failed accuracy check would only fail again."""
    return isinstance(state.result(raise_on_failure=False), dask_lda.TransientError)


@task(retry_condition_fn=may_pass)
def run_job(job: str, scheduler: str | None) -> dict[str, Any]:
    """One task is enough, because a job keeps its own progress and a retry goes on from there."""
    try:
        cluster = Client(scheduler) if scheduler else nullcontext()
    except OSError as error:
        raise dask_lda.TransientError(f"cannot reach the Dask scheduler: {error}") from None
    with cluster:
        return dask_lda.run_job(job)


@flow(name="dask-lda")
def job_flow(
    job: str, scheduler: str | None = None, retries: int = 3, pause_seconds: float = 60
) -> dict[str, Any]:
    return run_job.with_options(retries=retries, retry_delay_seconds=pause_seconds)(job, scheduler)


def deployment(job: Path, scheduler: str | None, cron: str) -> Any:
    parameters = {"job": str(job.absolute()), "scheduler": scheduler}
    return job_flow.to_deployment(job.stem, cron=cron, parameters=parameters, concurrency_limit=1)


@click.command()
@click.argument("job", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--scheduler", envvar="DASK_SCHEDULER_ADDRESS", help="A Dask scheduler to run on.")
@click.option("--cron", help="Serve the flow on this schedule, in UTC, instead of running it once.")
def main(job: Path, scheduler: str | None, cron: str | None) -> None:
    if cron is None:
        job_flow(str(job), scheduler)
    else:
        serve(deployment(job, scheduler, cron))


if __name__ == "__main__":
    main()
