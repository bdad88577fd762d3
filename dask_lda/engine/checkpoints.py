"""Keep the statistics of each span in one object, which is named by all that they depend on."""

import io
import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from dask_lda.core.kernel.accumulate import Summarise
from dask_lda.core.statistics import ClassStatistics
from dask_lda.engine.progress import stage
from dask_lda.engine.reduce import Call, plan_reduction, reduce_plan
from dask_lda.engine.scheduling import Scheduler
from dask_lda.errors import InputError
from dask_lda.sources.base import MiB, Source, SpanSize
from dask_lda.stores.chunks import checksum, without_checksum
from dask_lda.stores.digest import code_version, digest
from dask_lda.stores.folder import Folder
from dask_lda.stores.manifest import PARTIAL, require_apart, unseen_by_worker
from dask_lda.stores.parts import split_parts, statistics_from_parts, statistics_to_parts

SPAN_BYTES = 256 * MiB  # what a kill or a changed chunk costs
SPAN_CHUNKS = 32
MARK = "dask-lda-checkpoints"
OURS = re.compile(rf"[0-9a-f]{{32}}\.checkpoint({PARTIAL})?")


class LostCheckpointError(Exception):
    """A checkpoint that was listed proved absent or damaged, so its span must be read after all."""


class CheckpointedPass:
    """A pass that reads only the spans with no checkpoint. Making it lists the input, and no more."""

    def __init__(self, source: Source, reduction: Summarise, folder: Folder) -> None:
        require_apart(folder, source.folders)
        # With many features a checkpoint is large, and must cover enough rows to be worth writing.
        least_bytes = 0 if reduction.is_diagonal else 64 * source.n_features**2 * source.dtype.itemsize
        most_chunks = SPAN_CHUNKS if least_bytes <= SPAN_BYTES else math.inf
        size = SpanSize(max(SPAN_BYTES, least_bytes), most_units=most_chunks, most_spans=16384)
        self.planned = plan_reduction(source, reduction, size=size)
        if (spans := self.planned.plan.identities()) is None:
            raise InputError(
                "checkpoints need a zarr store or table files that are given by path, URL or zarr array, "
                "in a store that lists when its objects change."
            )
        # Other code may decode or sum the same objects otherwise.
        settings = digest(code_version(), reduction.settings)
        self._names = [f"{digest(settings, span)}.checkpoint" for span in spans]
        self.spans, self._reduction, self._folder = spans, reduction, folder

    @cached_property
    def done(self) -> set[int]:
        """The numbers of the spans that have a checkpoint."""
        present = set(self._folder.names())
        return {number for number, name in enumerate(self._names) if name in present}

    def run(self) -> ClassStatistics:
        """Checkpoints that belong to no span of this input are then removed."""
        statistics, folder = self.of_spans(range(len(self.spans))), self._folder
        folder.for_each(folder.delete, set(filter(OURS.fullmatch, folder.names())) - set(self._names))
        return statistics

    def of_spans(self, numbers: Sequence[int]) -> ClassStatistics:
        """The statistics of some spans, of which only those without a checkpoint are read."""
        source, folder = self.planned.source, self._folder
        scheduler = self.planned.within_memory(Scheduler.current(source.is_local or not folder.is_shared))
        _mark(folder)
        share_to_read = len(set(numbers) - self.done) / max(1, len(self.spans))
        with stage("statistics", round((source.n_bytes or 0) * share_to_read)):
            try:
                statistics = self._reduce(scheduler, numbers, self.done)
            except LostCheckpointError:  # trust none: each task then looks before it reads
                statistics = self._reduce(scheduler, numbers, set())
        self.done.update(numbers)
        return statistics

    def _reduce(self, scheduler: Scheduler, numbers: Sequence[int], done: set[int]) -> ClassStatistics:
        def around(position: int, call: Call) -> Call:
            number = numbers[position]
            if number in done:  # with no span among its arguments, the labels are not read either
                return (_load_or_make, self._folder, self._names[number])
            return (_load_or_make, self._folder, self._names[number], *call)

        plan = replace(self.planned.plan, spans=[self.planned.plan.spans[number] for number in numbers])
        return reduce_plan(scheduler, plan, self._reduction, "statistics", around)


def _mark(folder: Folder) -> None:
    """Leave a sign by which workers know that they see the same folder as the client."""
    if folder.get(MARK) is None:
        folder.put(MARK, b"Safe to delete: the input is then read again.\n")


def _load_or_make(
    folder: Folder, name: str, make: Callable[..., ClassStatistics] | None = None, *arguments: object
) -> ClassStatistics:
    """Looking first also spares the input when a task runs again because its worker died."""
    if (statistics := _load(folder, name)) is not None:
        return statistics
    if make is None:
        raise LostCheckpointError(name)
    statistics, file = make(*arguments), io.BytesIO()
    arrays, values = split_parts(statistics_to_parts(statistics))
    np.savez(file, allow_pickle=False, values=np.frombuffer(json.dumps(values).encode(), np.uint8), **arrays)
    data = file.getvalue()
    folder.put(name, data, checksum(data))
    return statistics


def _load(folder: Folder, name: str) -> ClassStatistics | None:
    if (data := folder.get(name)) is None:
        if folder.get(MARK) is None:
            raise unseen_by_worker(f"the checkpoints {folder}")
        return None
    try:
        with np.load(io.BytesIO(without_checksum(data).data)) as file:
            arrays = dict(file)
    except (ValueError, EOFError):
        return None
    return statistics_from_parts(json.loads(arrays.pop("values").tobytes()) | arrays)
