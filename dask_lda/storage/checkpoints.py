"""The statistics of finished spans, each in one object named by all that it depends on."""

import io
import json
import re
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from dask_lda.core.statistics import ClassStatistics
from dask_lda.storage.chunks import checksum, without_checksum
from dask_lda.storage.folder import Folder
from dask_lda.storage.saved import split_parts, statistics_from_parts, statistics_to_parts

OURS = re.compile(r"([0-9a-f]{32})\.checkpoint(\.[0-9a-f]{32}\.partial)?")


class LostCheckpointError(Exception):
    """A checkpoint that was listed proved absent or damaged, so its span must be read after all."""


@dataclass(frozen=True)
class Checkpoints:
    folder: Folder

    def present(self) -> set[str]:
        return {found[1] for name in self.folder.names() if (found := OURS.fullmatch(name)) and not found[2]}

    def save(self, identity: str, statistics: ClassStatistics) -> ClassStatistics:
        arrays, values = split_parts(statistics_to_parts(statistics))
        file = io.BytesIO()
        np.savez(
            file, allow_pickle=False, values=np.frombuffer(json.dumps(values).encode(), np.uint8), **arrays
        )
        self.folder.put(f"{identity}.checkpoint", file.getbuffer(), checksum(file.getbuffer()))
        return statistics

    def load(self, identity: str) -> ClassStatistics:
        key = f"{identity}.checkpoint"
        data = self.folder.get(key)
        try:
            with np.load(io.BytesIO(without_checksum(b"" if data is None else data).data)) as file:
                arrays = dict(file)
        except (ValueError, EOFError):
            self.folder.delete(key)
            raise LostCheckpointError(identity) from None
        return statistics_from_parts(json.loads(arrays.pop("values").tobytes()) | arrays)

    def remove_stale(self, current: Collection[str]) -> None:
        for name in self.folder.names():
            if (found := OURS.fullmatch(name)) and (found[2] or found[1] not in current):
                self.folder.delete(name)
