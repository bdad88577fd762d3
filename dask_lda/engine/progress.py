"""Progress bars and stage times, which are off unless asked for."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any


@dataclass
class Stage:
    """The time that a stage took, and the decoded size of the features that it covered, if known."""

    seconds: float = 0.0
    n_bytes: int = 0


_shown: ContextVar[bool] = ContextVar("dask_lda_progress", default=False)
_stages: ContextVar[dict[str, Stage] | None] = ContextVar("dask_lda_stages", default=None)


@contextmanager
def progress(show: bool = True) -> Iterator[dict[str, Stage]]:
    """Within this context, fits and writes show a progress bar, on threads and on a cluster alike.

    It gives a dictionary that fills with the time of each stage.
    """
    stages: dict[str, Stage] = {}
    shown_before, stages_before = _shown.set(show), _stages.set(stages)
    try:
        yield stages
    finally:
        _shown.reset(shown_before)
        _stages.reset(stages_before)


@contextmanager
def stage(name: str, n_bytes: int | None = None) -> Iterator[None]:
    start = time.perf_counter()
    yield
    if (stages := _stages.get()) is not None:
        record = stages.setdefault(name, Stage())
        record.seconds += time.perf_counter() - start
        record.n_bytes += n_bytes or 0


def progress_bar(title: str, n_tasks: int) -> Any:
    """A tqdm bar, or None if none is wanted."""
    if not _shown.get():
        return None
    from tqdm.auto import tqdm

    return tqdm(desc=title, total=n_tasks, unit="task", mininterval=0.5)
