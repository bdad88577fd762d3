"""How features are stored: the smallest boxes of samples that can be read alone, and the blocks of them."""

import math
from collections.abc import Sequence

from dask_lda.sources.base import MiB
from dask_lda.sources.grids.arrays import InputArray, density
from dask_lda.sources.grids.box_reader import InFile, StoredBlocks
from dask_lda.sources.grids.shards import InShards
from dask_lda.sources.grids.zarr_reader import InZarr, ZarrBlocks
from dask_lda.stores.regions import Grid, Region, enlarged, shape_of, steps_for, with_axes, without_axes

STORED_BLOCK_BYTES = 8 * MiB
STORED_BLOCK_CHUNKS = 256
LARGEST_JOINED_BLOCK = 64 * MiB
SMALLEST_UNIT = MiB
LARGEST_UNIT = 128 * MiB

STORED = InZarr | InFile | InShards


def width_of(features: Sequence[InputArray], axes: Sequence[int]) -> int:
    """The features that are read, of which a model may take fewer."""
    return len(features) * math.prod(features[0].shape[axis] for axis in axes)


class Storage:
    """`edges` are those of the shards of samples. Files that each hold some of the features are one shard."""

    def __init__(self, features: Sequence[InputArray], axes: tuple[int, ...], itemsize: int) -> None:
        first = features[0]
        self._axes = axes
        self.width = width_of(features, axes)
        self._samples = without_axes(first.shape, axes)
        self._sharded = first if isinstance(first, InShards) and 0 not in axes else None
        self._shards: list[Sequence[InputArray]] = (
            [*zip(*(each.inner for each in features), strict=True)]
            if self._sharded
            else [first.inner or features]
        )
        self.edges = self._sharded.edges if self._sharded else [0, self._samples[0]]
        densest = max(density(shard[0].values) for shard in self._shards)
        self.row_bytes = max(1, int(self.width * itemsize * densest))
        self._units = [*map(self._unit_of, self._shards)]
        self.unit_rows = max(max(1, math.prod(map(min, unit, self._samples))) for unit in self._units)

    def units(self) -> Grid:
        grid = Grid.regular(self._samples, self._units[0])
        if self._sharded is None:
            return grid
        shards = zip(self.edges, self.edges[1:], self._units, strict=False)
        first = [edge for start, stop, unit in shards for edge in range(start, stop, unit[0])]
        return Grid(([*(first or [0]), self.edges[-1]], *grid.edges[1:]), grid.shape)

    def _unit_of(self, arrays: Sequence[InputArray]) -> tuple[int, ...]:
        most_rows, least_rows = LARGEST_UNIT / self.row_bytes, SMALLEST_UNIT / self.row_bytes
        if stored := _in_zarr(arrays):
            unit = self._common_box([each.values.array.objects for each in stored])
            if math.prod(unit) > most_rows:
                unit = self._common_box([each.values.array.chunks for each in stored])
            return unit
        if not (chunks := [each.values.chunks for each in arrays if isinstance(each, InFile)]):
            slab = [max(1, size) for size in self._samples[1:]]
            return (max(1, int(least_rows / math.prod(slab))), *slab)
        unit = self._common_box(chunks)
        if math.prod(unit) > most_rows:  # its chunks are then decompressed more than once
            return steps_for([*map(min, unit, self._samples)], most_rows)
        return enlarged(unit, self._samples, least_rows)

    def _common_box(self, shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
        sides = zip(*(without_axes(shape, self._axes) for shape in shapes), strict=True)
        return tuple(math.lcm(*sizes) for sizes in sides)

    def blocks(self, span: Region, as_one: bool) -> list[StoredBlocks]:
        """For each shard that the span touches. Tiny chunks are read several to a block."""
        # Adding up a block's product costs d², whatever its rows.
        wanted_bytes = min(max(4096, 8 * self.width) * self.row_bytes, LARGEST_JOINED_BLOCK)
        wanted_rows, found = max(STORED_BLOCK_BYTES, wanted_bytes) / self.row_bytes, []
        for number, own in [*self._sharded.cut(span)] if self._sharded and self.edges[-1] else [(0, span)]:
            arrays, unit = self._shards[number], self._units[number]
            shape = enlarged(unit, shape_of(own), min(wanted_rows, STORED_BLOCK_CHUNKS * math.prod(unit)))
            n_rows = math.prod(shape_of(own) if as_one else map(min, shape, shape_of(own)))
            readers = [each.values.within(with_axes(own, self._axes, each.shape)) for each in arrays]
            kind, n_bytes = ZarrBlocks if _in_zarr(arrays) else StoredBlocks, max(1, n_rows) * self.row_bytes
            found.append(
                kind(readers, self._axes, own, self.edges[number], None if as_one else shape, n_bytes)
            )
        return found


def _in_zarr(arrays: Sequence[InputArray]) -> list[InZarr]:
    """None of them, unless all are."""
    found = [array for array in arrays if isinstance(array, InZarr)]
    return found if len(found) == len(arrays) else []
