"""The folds of scikit-learn's `StratifiedKFold`, from the labels alone: each class's rows, cut into runs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dask_lda.core.arrays import Array
from dask_lda.core.labels import factorize, positions_in, require_discrete, unite
from dask_lda.core.limits import require_room_for_classes
from dask_lda.core.rows import RowBlock

MOST_ROWS_LISTED = 2**19  # more are first counted in stretches, and listed only in those that hold a cut
STRETCHES = 1024


@dataclass(frozen=True, eq=False)
class ClassRuns:
    """`cuts` is (K, folds − 1): the position at which each later fold's run of each class starts."""

    classes: Array
    cuts: Array
    n_rows: int

    def folds_of(self, labels: Array, positions: Array) -> Array:
        codes = positions_in(self.classes, labels)
        n_classes, n_cuts = self.cuts.shape
        stride = self.n_rows + 1
        keys = (self.cuts + stride * np.arange(n_classes)[:, None]).ravel()
        folds: Array = np.searchsorted(keys, codes * stride + positions, "right") - codes * n_cuts
        return folds


@dataclass(frozen=True)
class Cells:
    """The rows of each class in each stretch, in that order: how many, and the first one's position."""

    classes: Array
    codes: Array
    firsts: Array
    counts: Array


@dataclass(frozen=True, repr=False)
class CountCells:
    """The reduction to `Cells`, for stretches of `width` positions. It may be kept `inside` others."""

    n_rows: int
    width: int
    label_position: Callable[[Array], Array] | None
    inside: tuple[Cells, int] | None = None

    def reduce(self, blocks: Iterable[RowBlock]) -> Cells:
        parts = [Cells(*np.empty((4, 0), np.intp))]
        for block in filter(len, blocks):
            classes, codes = factorize(block.labels)
            require_discrete(classes)
            positions = (
                block.row_numbers if self.label_position is None else self.label_position(block.row_numbers)
            )
            if self.inside is not None:
                outer, width = self.inside
                keys = positions_in(outer.classes, classes)[codes] * self.n_rows + positions // width
                wanted = np.isin(keys, outer.codes * self.n_rows + outer.firsts // width)
                codes, positions = codes[wanted], positions[wanted]
            parts.append(self._pooled(Cells(classes, codes, positions, np.ones(len(codes), np.intp))))
        return self.merge(parts)

    def merge(self, parts: Sequence[Cells]) -> Cells:
        classes, slots = unite([part.classes for part in parts])
        require_room_for_classes(len(classes), 1, per_class=False)
        starts = np.cumsum([0, *(len(part.classes) for part in parts)])
        columns = [
            (slots[start + part.codes], part.firsts, part.counts)
            for start, part in zip(starts, parts, strict=False)
        ]
        return self._pooled(Cells(classes, *map(np.concatenate, zip(*columns, strict=True))))

    def memory(self, n_rows: float) -> float:
        return 0

    def _pooled(self, cells: Cells) -> Cells:
        stretches = cells.firsts // self.width
        distinct, slots = factorize(stretches * len(cells.classes) + cells.codes)  # dense, so quick to count
        firsts = np.full(len(distinct), self.n_rows)
        np.minimum.at(firsts, slots, cells.firsts)
        codes = distinct % max(1, len(cells.classes))
        counts = np.bincount(slots, cells.counts).astype(np.intp)
        order = np.argsort(codes.astype(np.min_scalar_type(len(cells.classes))), kind="stable")
        return Cells(cells.classes, codes[order], firsts[order], counts[order])


def find_runs(
    count: Callable[[CountCells], Cells],
    n_rows: int,
    n_folds: int,
    label_position: Callable[[Array], Array] | None,
) -> ClassRuns:
    """`count` makes a pass over the labels."""
    counting = CountCells(n_rows, 1 if n_rows <= MOST_ROWS_LISTED else n_rows // STRETCHES, label_position)
    cells = count(counting)
    sizes = np.bincount(cells.codes, cells.counts, len(cells.classes)).astype(np.intp)
    # scikit-learn lines the classes up as they first appear, and deals that line round the folds.
    order = np.argsort(cells.firsts[np.searchsorted(cells.codes, np.arange(len(sizes)))])
    line_starts = (np.cumsum(sizes[order]) - sizes[order])[np.argsort(order)]
    dealt = (sizes[:, None] + (line_starts[:, None] - np.arange(n_folds) - 1) % n_folds) // n_folds
    ranks = np.cumsum(dealt, axis=1)[:, :-1]
    exists = ranks < sizes[:, None]
    ranks = (ranks + (np.cumsum(sizes) - sizes)[:, None])[exists]  # among all rows, by class
    holders = np.searchsorted(np.cumsum(cells.counts), ranks, "right")
    if counting.width > 1:
        is_held = np.isin(np.arange(len(cells.counts)), holders)
        ranks -= np.cumsum(cells.counts * ~is_held)[holders]
        held = Cells(cells.classes, cells.codes[is_held], cells.firsts[is_held], cells.counts[is_held])
        cells = count(replace(counting, width=1, inside=(held, counting.width)))
        holders = np.searchsorted(np.cumsum(cells.counts), ranks, "right")
    cuts = np.full(exists.shape, n_rows)
    cuts[exists] = cells.firsts[holders]
    return ClassRuns(cells.classes, cuts, n_rows)
