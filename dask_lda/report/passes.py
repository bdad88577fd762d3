"""The passes over data that figures need. Workers import this, so it knows nothing of matplotlib."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dask_lda.core.arrays import Array
from dask_lda.core.labels import positions_in
from dask_lda.core.reductions.confusion import CountPredictions, require_scored
from dask_lda.core.reductions.evaluation import Evaluate, Evaluation
from dask_lda.core.reductions.sampling import DrawSample
from dask_lda.core.rows import RowBlock
from dask_lda.core.rules.base import Rule
from dask_lda.engine.reduce import Reduction, reduce_source
from dask_lda.errors import InputError
from dask_lda.sources.base import Sides, Source
from dask_lda.sources.grids.source import GridSource

SAMPLE_ROWS, SEED = 5000, 0


def _n_values(rules: Sequence[Rule]) -> int:
    return sum(math.prod(rule.shape) for rule in rules)


def _side_by_side(rules: Sequence[Rule], block: RowBlock, allow_missing: bool = False) -> Array:
    return np.column_stack([rule.apply(block, allow_missing) for rule in rules])


@dataclass(frozen=True, repr=False)
class SamplePoints(DrawSample):
    """A sample that keeps only the results of some rules, so that its size is the same at any width."""

    rules: Sequence[Rule]

    def reduce(self, blocks: Iterable[RowBlock]) -> RowBlock:
        chosen = (block.take(self._candidates(block)) for block in filter(len, blocks))
        return super().reduce(replace(rows, features=_side_by_side(self.rules, rows)) for rows in chosen)


@dataclass(frozen=True, repr=False)
class Together:
    """Reductions that share one read."""

    reductions: Sequence[Reduction[Any]]

    def reduce(self, blocks: Iterable[RowBlock]) -> list[Any]:
        totals = [reduction.reduce([]) for reduction in self.reductions]
        for block in filter(len, blocks):
            totals = self.merge([totals, [reduction.reduce([block]) for reduction in self.reductions]])
        return totals

    def merge(self, parts: Sequence[list[Any]]) -> list[Any]:
        return [reduction.merge(own) for reduction, *own in zip(self.reductions, *parts, strict=True)]

    def memory(self, n_rows: float) -> float:
        return sum(reduction.memory(n_rows) for reduction in self.reductions)


def survey(
    source: Source, views: Sequence[Rule], judged: Sequence[Rule], classes: Array, size: int = SAMPLE_ROWS
) -> tuple[RowBlock, list[Evaluation]]:
    """In one pass, a sample of the results of `views`, and an evaluation of each rule in `judged`."""
    sampling = SamplePoints(size, SEED, _n_values(views), views)
    together = Together([sampling, *(Evaluate(CountPredictions([rule], classes)) for rule in judged)])
    title = "scoring" if judged else "sampling"
    width = max((rule.working_width for rule in judged), default=0)
    candidates, *evaluations = reduce_source(source.numbered(), together, title, width)
    if judged:
        require_scored(evaluations[0].counts, classes)
    return sampling.finish(candidates), evaluations


Pixels = list[tuple[Array, Array, Array]]  # rows and columns in the small image, and their values


@dataclass(frozen=True, repr=False)
class ThinPixels:
    """The reduction to `depth` values at every `step`th pixel, down and across."""

    values_of: Callable[[RowBlock], Array]
    depth: int
    shape: tuple[int, int]
    step: int

    def reduce(self, blocks: Iterable[RowBlock]) -> Pixels:
        pixels = []
        for block in filter(len, blocks):
            rows, columns = np.divmod(block.row_numbers, self.shape[1])
            kept = np.flatnonzero((rows % self.step == 0) & (columns % self.step == 0))
            if len(kept):
                values = self.values_of(block if self.step == 1 else block.take(kept))
                pixels.append((rows[kept] // self.step, columns[kept] // self.step, values))
        return pixels

    def merge(self, parts: Sequence[Pixels]) -> Pixels:
        return [pixels for part in parts for pixels in part]

    def memory(self, n_rows: float) -> float:
        return 8 * (2 + self.depth) * math.prod(self.shape) / self.step**2


@dataclass(frozen=True, repr=False)
class Cube:
    """A source whose rows are pixels, seen at every `step`th one. Pixels without a value are NaN."""

    source: GridSource
    shape: tuple[int, int]
    step: int

    @classmethod
    def of(cls, source: Source, longest_side: int) -> "Cube":
        if not isinstance(source, GridSource) or len(source.samples.dims) != 2:
            raise InputError(
                f"an image needs two dimensions beside the features, but X has {source.samples.dims}. "
                "Pass one cube, such as (y, x, band)."
            )
        height, width = source.layout.naming.sample_shape
        if not height * width:
            raise InputError(f"the cube is {height} × {width} pixels, so there is nothing to draw.")
        return cls(source, (height, width), math.ceil(max(height, width) / longest_side))

    def results(self, rules: Sequence[Rule], allow_missing: bool) -> Array:
        """(height, width, values) for all pixels, with a label or not."""
        every_pixel = replace(self.source, sides=Sides(None, None, None))
        values_of = partial(_side_by_side, rules, allow_missing=allow_missing)
        return self._image(every_pixel, values_of, _n_values(rules))

    def labels(self, classes: Array) -> Array:
        """(height, width) each label's position among the classes, or −1. No features are read."""
        return self._image(self.source.labels_only(), partial(_label_positions, classes), 1)[..., 0]

    def _image(self, source: Source, values_of: Callable[[RowBlock], Array], depth: int) -> Array:
        thinning = ThinPixels(values_of, depth, self.shape, self.step)
        image = np.full((*(math.ceil(side / self.step) for side in self.shape), depth), np.nan)
        for rows, columns, values in reduce_source(source, thinning, "image"):
            image[rows, columns] = values
        return image


def _label_positions(classes: Array, block: RowBlock) -> Array:
    return positions_in(classes, block.labels)[:, None]
