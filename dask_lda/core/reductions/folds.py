"""Assign rows to folds, whatever the chunking, and reduce each fold to statistics in one pass."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from dask_lda.core.arrays import Array, rows_by_class
from dask_lda.core.hashing import hash_integers, hash_labels
from dask_lda.core.kernel.accumulate import Accumulator, Summarise
from dask_lda.core.labels import factorize, positions_in
from dask_lda.core.reductions.runs import ClassRuns
from dask_lda.core.rows import RowBlock
from dask_lda.core.statistics import ClassStatistics, merge
from dask_lda.errors import InputError, TooLargeError

MOST_FOLDS = 1000
NEVER_HELD_OUT = -1


@dataclass(frozen=True, eq=False)
class FoldAssignment:
    """How rows get a fold: in runs of each class, dealt by number, by a hash of their group, or by a table.

    label_position : where labels are repeated along a dimension, the place that a row shares with its like
    """

    by: Literal["runs", "dealing", "hash", "table"]
    n_folds: int
    seed: int = 0
    groups: Array | None = None
    folds: Array | None = None
    runs: ClassRuns | None = None
    label_position: Callable[[Array], Array] | None = None

    @property
    def by_group(self) -> bool:
        return self.by in ("hash", "table")

    def of_groups(self, groups: Array) -> Array:
        if self.groups is not None and self.folds is not None:
            folds: Array = self.folds[positions_in(self.groups, groups)]
            return folds
        distinct, codes = factorize(groups)
        return (hash_labels(distinct, self.seed) % np.uint64(self.n_folds)).astype(np.intp)[codes]

    def of_rows(self, block: RowBlock) -> Array:
        if self.by_group:
            return self.of_groups(np.ma.getdata(block.groups))
        positions = (
            block.row_numbers if self.label_position is None else self.label_position(block.row_numbers)
        )
        if self.runs is not None:
            return self.runs.folds_of(block.labels, positions)
        # Each run of n_folds rows is dealt round the folds from a random start. So the folds are equal,
        # a sorted store is stratified, and a periodic one does not fall into step.
        runs, places = np.divmod(positions, self.n_folds)
        starts = (hash_integers(runs, self.seed) % np.uint64(self.n_folds)).astype(np.intp)
        folds: Array = (places + starts) % self.n_folds
        return folds


def split_by(block: RowBlock, keys: Array) -> Iterator[tuple[Any, RowBlock]]:
    distinct, codes = factorize(keys)
    for key, rows in zip(distinct, rows_by_class(codes, len(distinct)), strict=True):
        yield key, replace(block if len(distinct) == 1 else block.take(rows), left_out=Counter())


@dataclass(frozen=True)
class FoldParts:
    """Statistics of each group if `by_group`, else of each fold. `rest` only counts the rows left out."""

    parts: dict[Any, ClassStatistics]
    by_group: bool
    rest: ClassStatistics


@dataclass(frozen=True, repr=False)
class SummariseFolds:
    """The reduction to the statistics of each fold.

    A hash would deal a few groups unevenly. So groups are kept apart while they are few, to be
    balanced at the end, and are hashed into folds once there prove to be many.
    """

    summarise: Summarise
    assignment: FoldAssignment

    @property
    def _most_groups(self) -> int:
        if self.assignment.by == "table":
            return MOST_FOLDS
        roomy = 16 * self.assignment.n_folds * self.summarise.memory(np.inf) <= 2**31
        return (16 if roomy else 4) * self.assignment.n_folds

    def reduce(self, blocks: Iterable[RowBlock]) -> FoldParts:
        return self.summarise.safely(lambda settings: self._reduce(blocks, settings), blocks)

    def _reduce(self, blocks: Iterable[RowBlock], settings: Summarise) -> FoldParts:
        def finish() -> FoldParts:
            parts = {key: accumulator.result() for key, accumulator in accumulators.items()}
            return FoldParts(parts, by_group, Accumulator(settings).result())

        accumulators: dict[Any, Accumulator] = {}
        finished, by_group, left_out = [], self.assignment.by_group, Counter[str]()
        for block in blocks:
            left_out += block.left_out
            if not len(block):
                continue
            groups = np.ma.getdata(block.groups)
            if (
                by_group
                and len({*accumulators, *factorize(groups)[0][: self._most_groups + 1]}) > self._most_groups
            ):
                finished.append(self._hashed(finish()))
                accumulators, by_group = {}, False
            for key, rows in split_by(block, groups if by_group else self.assignment.of_rows(block)):
                if key not in accumulators:
                    accumulators[key] = Accumulator(settings)
                accumulators[key].add(rows)
        result = self.merge([*finished, finish()])
        return replace(result, rest=replace(result.rest, left_out=dict(left_out)))

    def merge(self, parts: Sequence[FoldParts]) -> FoldParts:
        keys = {key for part in parts for key in part.parts}
        by_group = all(part.by_group for part in parts) and len(keys) <= self._most_groups
        parts = parts if by_group else [self._hashed(part) for part in parts]
        entries = [entry for part in parts for entry in part.parts.items()]
        return FoldParts(_pooled(entries), by_group, merge([part.rest for part in parts]))

    def memory(self, n_rows: float) -> float:
        n_folds = max(self.assignment.n_folds, 1)
        return n_folds * self.summarise.memory(n_rows / n_folds)

    def _hashed(self, found: FoldParts) -> FoldParts:
        if not found.by_group:
            return found
        if self.assignment.by == "table":
            raise TooLargeError(f"cv names more than {MOST_FOLDS:,} folds. For ids of groups, use groups=.")
        folds = self.assignment.of_groups(np.array(list(found.parts)))
        return FoldParts(_pooled(zip(folds, found.parts.values(), strict=True)), False, found.rest)

    def finish(self, found: FoldParts) -> tuple[FoldAssignment, dict[int, ClassStatistics]]:
        """The assignment that the scoring pass must follow, and the statistics of each fold."""
        assignment = self.assignment
        if found.by_group:
            groups = factorize(np.array(list(found.parts)))[0]
            if assignment.by == "table":
                held_out = (
                    groups != NEVER_HELD_OUT if groups.dtype.kind in "if" else np.ones(len(groups), bool)
                )
                folds = np.where(held_out, np.cumsum(held_out) - 1, NEVER_HELD_OUT)
                n_folds = int(held_out.sum())
            else:
                n_folds = assignment.n_folds
                folds = _balance([found.parts[group].total_weight for group in groups], n_folds)
            assignment = FoldAssignment("table", n_folds, groups=groups, folds=folds)
            parts = _pooled(zip(folds, (found.parts[group] for group in groups), strict=True))
        else:
            parts = found.parts
        if len(parts) < 2 or not set(range(assignment.n_folds)) <= set(parts):
            what = "groups" if self.assignment.by_group else "rows"
            raise InputError(
                f"cv needs {max(assignment.n_folds, 2)} folds, but the {what} fill only {len(parts)}. "
                f"Ask for no more folds than there are {what}, or give an array of fold numbers."
            )
        return assignment, {int(fold): statistics for fold, statistics in parts.items()}


def _pooled(entries: Iterable[tuple[Any, ClassStatistics]]) -> dict[Any, ClassStatistics]:
    by_key: dict[Any, list[ClassStatistics]] = {}
    for key, statistics in entries:
        by_key.setdefault(key, []).append(statistics)
    return {key: merge(parts) for key, parts in by_key.items()}


def _balance(weights: Sequence[float], n_folds: int) -> Array:
    """Give each group, heaviest first, to the lightest fold."""
    # Rounded, so that the order in which the weights were summed breaks no tie.
    shares = np.round(np.array(weights) / (sum(weights) or 1) * 2**30) + 1
    folds, loads = np.zeros(len(shares), np.intp), np.zeros(n_folds)
    for group in np.argsort(-shares, kind="stable"):
        folds[group] = loads.argmin()
        loads[folds[group]] += shares[group]
    return folds
