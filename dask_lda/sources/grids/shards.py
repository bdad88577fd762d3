"""Arrays of several files or stores, as one that runs through them along its first axis."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from dask.task_spec import GraphNode, Task

from dask_lda.core.arrays import Array
from dask_lda.errors import InputError
from dask_lda.sources.base import SharedTasks
from dask_lda.sources.grids.arrays import InputArray, Part
from dask_lda.sources.grids.axes import require_same_places
from dask_lda.stores.digest import digest
from dask_lda.stores.regions import Grid, Region, shifted, whole


class InShards(InputArray):
    """The shards are its `inner` arrays."""

    @functools.cached_property
    def edges(self) -> list[int]:
        return [0, *itertools.accumulate(shard.shape[0] for shard in self.inner)]

    @property
    def grid(self) -> Grid:
        first = [size for shard in self.inner for size in shard.grid.chunks[0]]
        return Grid.of_chunks([first, *self.inner[0].grid.chunks[1:]])

    def cut(self, region: Region) -> Iterator[tuple[int, Region]]:
        """The number of each shard that the region touches, and the part of it, counted within the shard."""
        for (number,), (side,) in Grid((self.edges,), self.shape[:1]).cut(region[:1]):
            yield number, shifted((side, *region[1:]), -self.edges[number])

    def _by_shard(self, regions: Sequence[Region]) -> Iterator[tuple[int, Sequence[int], Sequence[Region]]]:
        """Each shard that is touched, with the numbers of the regions that do so, and its parts of them."""
        touched = defaultdict(list)
        for place, region in enumerate(regions):
            for number, own in self.cut(region):
                touched[number].append((place, own))
        for number, found in touched.items():
            yield number, [place for place, _ in found], [own for _, own in found]

    def parts(self, regions: Sequence[Region], shared: SharedTasks) -> Iterator[list[GraphNode]]:
        parts: list[list[GraphNode]] = [[] for _ in regions]
        for number, places, own in self._by_shard(regions):
            for place, node in zip(places, self.inner[number].nodes(own, shared), strict=True):
                parts[place].append(Task(None, _moved, node, self.edges[number]))
        return iter(parts)

    def identities(self, regions: Sequence[Region]) -> list[str] | None:
        """They do not depend on the shards before, so a window of shards may move."""
        identities = [""] * len(regions)
        for number, places, own in self._by_shard(regions):
            if (found := self.inner[number].identities(own)) is None:
                return None
            for place, identity in zip(places, found, strict=True):
                identities[place] = digest(identities[place], identity)
        return identities


def _moved(part: Part, offset: int) -> Part:
    absent = [(first + offset, *others) for first, *others in part.absent]
    return Part(shifted(part.region, offset), part.values, absent)


def concatenated(shards: Sequence[InputArray]) -> InputArray:
    first = shards[0]
    for shard in shards[1:]:
        found = [(each.shape[1:], each.dims, each.dtype.kind in "OSUT") for each in (first, shard)]
        if found[0] != found[1] or not shard.shape or not first.shape:
            one, other = (f"{each.folders[0]} is {each.dtype} {each.shape}" for each in (first, shard))
            raise InputError(
                f"{one}, but {other}. Files are put together along their first dimension, so their types and "
                "other dimensions must agree. Choose among them with a pattern, such as X_*.npy."
            )
        if first.dims:
            named = (replace(each, name=str(each.folders[0])) for each in (first, shard))
            require_same_places(next(named), next(named), first.dims[1:])
    if len(shards) == 1:
        return first

    @functools.cache
    def coordinate(name: str) -> Array | None:
        if name in (first.dims or ())[1:]:
            return first.coordinate(name)
        parts = [values for shard in shards if (values := shard.coordinate(name)) is not None]
        return np.concatenate(parts) if len(parts) == len(shards) else None

    shape = (sum(shard.shape[0] for shard in shards), *first.shape[1:])
    like = np.broadcast_to(np.zeros((), np.result_type(*{shard.dtype for shard in shards})), shape)
    folders = tuple(folder for shard in shards for folder in shard.folders)
    return InShards(like, first.name, first.dims, coordinate, folders, first.grid_mapping, shards)


def paired(side: InputArray, features: InputArray, feature_axes: Sequence[int]) -> InputArray:
    """Labels that lack the dimension along which the files follow each other are the same in each."""
    if not isinstance(side, InShards) or not isinstance(features, InShards):
        return side
    if side.dims and features.dims and side.dims[0] != features.dims[0]:
        if len({shard.digests([whole(shard.shape)])[0] for shard in side.inner}) > 1:
            raise InputError(
                f"{side.name} differs from file to file, but does not start with {features.dims[0]!r}, along "
                "which they follow each other. Give the path of one, such as scene.nc/truth."
            )
        return side.inner[0]
    if side.dims and 0 in feature_axes:
        raise InputError(
            f"the files follow each other along {side.dims[0]!r}, so they are the features of the same rows, "
            "and need one file of labels. For scenes of several places, call partial_fit on each."
        )
    # Equal totals would hide a shard that has too many labels, behind one that has too few.
    if len(side.inner) == len(features.inner) and 0 not in feature_axes:
        for ours, theirs in zip(features.inner, side.inner, strict=True):
            if ours.shape[0] != theirs.shape[0]:
                raise InputError(
                    f"{ours.folders[0]} has {ours.shape[0]:,} rows, but {theirs.folders[0]} has "
                    f"{theirs.shape[0]:,}. Shards are paired in the order of their names."
                )
    return side
