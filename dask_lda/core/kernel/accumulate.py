"""Reduce a stream of row blocks to class statistics, each multiplied in the quickest way that is accurate."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import TypeVar

import numpy as np
import scipy.sparse

from dask_lda.core.arrays import (
    Array,
    column_squares,
    dense,
    less_centres,
    means_by_class,
    tiles,
)
from dask_lda.core.devices import array_library, is_on_gpu
from dask_lda.core.kernel import anchored, whole
from dask_lda.core.kernel.moments import Moments, sample_of
from dask_lda.core.kernel.products import CodedRows, Multiplier, UnsuitedRowsError
from dask_lda.core.kernel.single import CheckedFloat32, exceeds
from dask_lda.core.labels import factorize, require_discrete
from dask_lda.core.limits import FEWER_FEATURES, has_memory, require_memory, require_room_for_classes
from dask_lda.core.rows import RowBlock, concatenate
from dask_lda.core.scatter import Scatter
from dask_lda.core.statistics import ClassStatistics, merge
from dask_lda.errors import InputError

T = TypeVar("T")
logger = logging.getLogger(__name__)

LEAST_BLOCK_ROWS = 1024
LEAST_HELD_VALUES = 2**21
# The rows, beyond one for each class, by which to choose a way to multiply. With fewer, all axes look weak.
PILOT_ROWS, PILOT_ROWS_PER_FEATURE = 1024, 4
# A stream has no end of blocks, so its setbacks must not add up: a run of quick blocks cancels them.
MOST_SETBACKS, FORGIVING_BLOCKS = 3, 16


class UnsafeProductsError(Exception):
    """Float32 products passed the first check but not the last, so the rows must be read again."""


@dataclass(frozen=True, eq=False, repr=False)
class Summarise:
    """The reduction from row blocks to `ClassStatistics`.

    rounding : one entry for each feature
    quick_rows : about how many rows there are in all tasks, if products other than float64 may be tried
    comes_once : whether the rows cannot be read again, so that each block must be checked as it comes
    """

    rounding: Array
    per_class: bool = False
    quick_rows: float = 0
    feature_names: tuple[str, ...] | None = None
    feature_dim: str | None = None
    precision: str = "auto"  # what was asked for; `quick_rows` also depends on the input
    device: str = "cpu"
    is_diagonal: bool = False
    comes_once: bool = False

    @property
    def settings(self) -> list[object]:
        """What the statistics of given rows depend on."""
        return [self.per_class, self.is_diagonal, self.precision, self.feature_dim]

    def reduce(self, blocks: Iterable[RowBlock]) -> ClassStatistics:
        def attempt(settings: Summarise) -> ClassStatistics:
            accumulator = Accumulator(settings)
            deque(map(accumulator.add, blocks), 0)  # a loop would hold each block while the next is read
            return accumulator.result()

        return self.safely(attempt, blocks)

    def safely(self, attempt: Callable[["Summarise"], T], blocks: Iterable[RowBlock]) -> T:
        """Call `attempt`, which reads the blocks, and again in float64 if float32 proves unsafe."""
        try:
            return attempt(replace(self, comes_once=isinstance(blocks, Iterator)))
        except UnsafeProductsError:
            logger.info("reading a span again in float64: its later rows made some axis too weak for float32")
            return attempt(replace(self, quick_rows=0))

    def merge(self, parts: Sequence[ClassStatistics]) -> ClassStatistics:
        return merge(parts)

    def memory(self, n_rows: float) -> float:
        """The bytes that one task or one merge needs for this many rows, apart from what classes add."""
        n_features = len(self.rounding)
        if self.is_diagonal:
            return 4 * 8 * max(LEAST_HELD_VALUES, n_features)
        return 4 * 8 * n_features * (n_features if self.per_class else min(n_rows, n_features))


class Accumulator:
    """Takes labelled blocks of any size, and gives their statistics."""

    def __init__(self, settings: Summarise) -> None:
        array_library(settings.device)  # a GPU that is absent fails before anything is read
        self._settings, self._n_features = settings, len(settings.rounding)
        self._left_out: Counter[str] = Counter()
        self._short_blocks: list[RowBlock] = []
        self._short_rows = 0
        self._held_blocks: list[RowBlock] = []
        self._held_values = 0
        self._moments: Moments | None = None
        self._finished: list[ClassStatistics] = []
        self._doubts: list[Array] = []
        self._pilot_rows = max(PILOT_ROWS, PILOT_ROWS_PER_FEATURE * self._n_features)
        self._rows_to_try = self._pilot_rows
        if settings.quick_rows < 4 * self._pilot_rows:  # a pilot for so many features would cost too much
            self._pilot_rows, self._rows_to_try = PILOT_ROWS, max(PILOT_ROWS, 2 * self._n_features)
        may_try = (
            settings.quick_rows >= 2 * max(2 * PILOT_ROWS, self._rows_to_try) and settings.device == "cpu"
        )
        may_try = (
            may_try and not settings.per_class and has_memory(4 * 8 * self._rows_to_try * self._n_features)
        )
        # The blocks until a quicker way is tried. Each setback makes the wait four times as long.
        self._blocks_to_trial, self._setbacks = 0 if may_try else -1, 0

    def add(self, block: RowBlock) -> None:
        self._left_out += block.left_out
        if not len(block):
            return
        if self._settings.is_diagonal or anchored.is_very_sparse(block.features):
            self._hold(block)
        else:
            self._add_dense(block)

    def _hold(self, block: RowBlock) -> None:
        """Until the values outweigh their statistics, which must be made and merged."""
        block.require_finite()
        self._held_blocks.append(block)
        self._held_values += block.features.size  # of a sparse block, those that are stored
        n_classes = len(self._finished[0].classes if self._finished else factorize(block.labels)[0])
        size = self._n_features * (4 * n_classes if self._settings.is_diagonal else self._n_features)
        if self._held_values >= max(LEAST_HELD_VALUES, size):
            self._reduce_held()

    @np.errstate(all="ignore")
    def _reduce_held(self) -> None:
        blocks, self._held_blocks, self._held_values = self._held_blocks, [], 0
        settings, n_features = self._settings, self._n_features
        if (
            not (settings.is_diagonal or settings.per_class or self._finished)
            and sum(map(len, blocks)) < n_features
        ):
            for block in blocks:
                self._add_dense(block)
            return
        if not all(scipy.sparse.issparse(block.features) for block in blocks):
            blocks = [replace(block, features=dense(block.features)) for block in blocks]
        block = blocks[0] if len(blocks) == 1 else concatenate(blocks)
        classes, codes = factorize(block.labels)
        require_discrete(classes)
        require_room_for_classes(len(classes), n_features, settings.per_class and not settings.is_diagonal)
        rows = CodedRows(block.features, codes, block.weights)
        counts = np.bincount(codes, block.weights) * 1.0
        if settings.is_diagonal:
            means, scatter = anchored.squares_by_class(rows, counts)
        else:
            require_memory(settings.memory(np.inf), f"the scatter of {n_features:,} features", FEWER_FEATURES)
            means, scatter = anchored.sparse_scatter(rows, counts, settings.per_class)
        self._keep(classes, counts, means, scatter, {Multiplier.name: len(block)})
        if not np.isfinite(self._finished[0].scatter.diagonal()).all():
            raise _overflow()

    def _add_dense(self, block: RowBlock) -> None:
        # Until there are as many rows as features, the rows themselves are the smaller summary.
        enough = max(LEAST_BLOCK_ROWS, 0 if self._moments or self._settings.per_class else self._n_features)
        if self._blocks_to_trial == 0:
            enough = self._rows_to_try
        if len(block) >= enough:
            self._reduce(block)
        else:
            block.require_finite()
            self._short_rows += len(block)
            require_memory(
                4 * 8 * self._short_rows * self._n_features,
                f"{self._short_rows:,} rows of {self._n_features:,} features",
                FEWER_FEATURES,
            )
            self._short_blocks.append(replace(block, features=dense(block.features)))
            if self._short_rows >= enough:
                self._reduce(self._take_short_blocks())

    def result(self) -> ClassStatistics:
        if self._held_blocks:
            self._reduce_held()
        if self._moments is not None or self._settings.per_class:
            if self._short_blocks:
                self._reduce(self._take_short_blocks())
        elif self._short_blocks:
            self._finished = [merge([*self._finished, self._two_pass(self._take_short_blocks(float))])]
        self._finish_moments()
        statistics = self._finished[0] if self._finished else self._empty()
        if self._doubts and not exceeds(statistics.within_scatter, reduce(np.add, self._doubts)):
            raise UnsafeProductsError
        return replace(statistics, left_out=dict(self._left_out))

    def _take_short_blocks(self, dtype: type | None = None) -> RowBlock:
        block = concatenate(self._short_blocks, dtype)
        self._short_blocks, self._short_rows = [], 0
        return block

    @np.errstate(all="ignore")  # NaN and overflow are looked for in the results, where it is free
    def _reduce(self, block: RowBlock) -> None:
        classes, codes = factorize(block.labels)
        rows = CodedRows(block.features, codes, block.weights)
        self._blocks_to_trial -= 1
        if self._blocks_to_trial == -1 and not is_on_gpu(block.features):
            try:
                quick = self._quick_moments(classes, rows)
                self._finish_moments()
                self._moments = quick
            except UnsuitedRowsError as reason:
                self._setbacks += 2  # such rows seldom change for the better
                self._set_back(reason)
        self._moments = self._moments or self._double_moments(rows)
        try:
            self._moments.add(classes, rows)
        except UnsuitedRowsError as reason:
            block.require_finite()
            if type(self._moments.multiplier) is not Multiplier:
                self._set_back(reason)
            self._finish_moments()
            self._moments = self._double_moments(rows)
            try:
                self._moments.add(classes, rows, surely=True)
            except UnsuitedRowsError:
                raise _overflow() from None

    def _set_back(self, reason: UnsuitedRowsError) -> None:
        logger.info("multiplying some rows in float64: %s", reason)
        setbacks = 0 if self._blocks_to_trial < -FORGIVING_BLOCKS else min(self._setbacks, MOST_SETBACKS)
        self._blocks_to_trial, self._setbacks = 4**setbacks - 1, setbacks + 1

    def _double_moments(self, rows: CodedRows) -> Moments:
        device = "cuda" if is_on_gpu(rows.features) else self._settings.device
        return Moments(Multiplier(self._n_features, device), self._settings.per_class)

    def _quick_moments(self, classes: Array, rows: CodedRows) -> Moments:
        """Choose by a sample of these rows."""
        dtype, unweighted = rows.features.dtype, rows.weights is None
        if dtype.itemsize == 1 and unweighted and whole.has_byte_instructions():
            return Moments(whole.Bytes(self._n_features), per_class=False)
        if not np.can_cast(dtype, np.float32):
            raise UnsuitedRowsError(f"float32 cannot hold {dtype}")
        sample = sample_of(rows, np.ones(len(classes), bool), self._pilot_rows + len(classes))
        means = means_by_class(sample.features, sample.codes, len(classes), sample.weights)
        are_whole = unweighted and all(map(_is_whole, (sample.features[:1], sample.features)))
        values = less_centres(sample.features, sample.codes, means)
        if sample.weights is not None:
            values *= np.sqrt(sample.weights)[:, None]
        spread = np.sqrt(column_squares(values) / len(values))
        if not np.isfinite(spread).all():
            raise UnsuitedRowsError("the squares are not finite")
        if are_whole and spread.max() <= whole.LARGEST_SPREAD:
            multiplier: Multiplier = whole.WholeFloat32(spread, means)
        elif (spare_rows := len(values) - len(classes)) < self._pilot_rows // 2:
            raise UnsuitedRowsError("the classes have too few rows in a block")
        else:
            multiplier = CheckedFloat32(values, spread, spare_rows, self._settings.quick_rows)
        moments = Moments(multiplier, per_class=False, comes_once=self._settings.comes_once)
        moments.place(classes, means)
        return moments

    def _finish_moments(self) -> None:
        moments, self._moments = self._moments, None
        if moments is None or not moments.n_rows:
            return
        self._keep(*moments.finish(), {moments.multiplier.name: moments.n_rows})
        if not self._settings.comes_once and (doubt := moments.multiplier.doubt()) is not None:
            self._doubts.append(doubt)

    def _keep(
        self, classes: Array, counts: Array, means: Array, scatter: Array, products: dict[str, int]
    ) -> None:
        by_class = scatter if self._settings.per_class else None
        pooled = Scatter(scatter if by_class is None else scatter.sum(axis=0))
        self._finished = [
            merge([*self._finished, self._statistics(classes, counts, means, pooled, by_class, products)])
        ]

    @np.errstate(all="ignore")
    def _two_pass(self, block: RowBlock) -> ClassStatistics:
        """The statistics of a few float64 rows, which are centred in place to become the factor."""
        classes, codes = factorize(block.labels)
        require_discrete(classes)
        require_room_for_classes(len(classes), self._n_features, per_class=False)
        residuals, means = block.features, np.empty((len(classes), self._n_features))
        for columns in tiles(self._n_features, max(64, 2**18 // len(block))):
            means[:, columns] = means_by_class(residuals[:, columns], codes, len(classes), block.weights)
            residuals[:, columns] -= means[codes, columns]
        if block.weights is not None:
            residuals *= np.sqrt(block.weights)[:, None]
        scatter = Scatter(residuals, is_factor=True)
        if not np.isfinite(scatter.diagonal()).all():
            raise _overflow()
        if len(block) >= self._n_features:
            scatter = Scatter(scatter.matrix())
        counts = np.bincount(codes, block.weights).astype(float)
        return self._statistics(classes, counts, means, scatter, None, {Multiplier.name: len(block)})

    def _empty(self) -> ClassStatistics:
        no_rows = np.empty((0, self._n_features))
        shape = (
            (0, self._n_features) if self._settings.is_diagonal else (0, self._n_features, self._n_features)
        )
        by_class = np.empty(shape) if self._settings.per_class else None
        scatter = (
            Scatter(np.zeros(self._n_features)) if self._settings.is_diagonal else Scatter(no_rows, True)
        )
        return self._statistics(np.empty(0), np.empty(0), no_rows, scatter, by_class, {})

    def _statistics(
        self,
        classes: Array,
        counts: Array,
        means: Array,
        scatter: Scatter,
        by_class: Array | None,
        products: dict[str, int],
    ) -> ClassStatistics:
        settings = self._settings
        return ClassStatistics(
            classes,
            counts,
            means,
            scatter,
            sum(products.values()),
            settings.rounding,
            by_class,
            settings.feature_names,
            settings.feature_dim,
            products=products,
        )


def _is_whole(values: Array) -> bool:
    return values.dtype.kind != "f" or bool((values == np.rint(values)).all())


def _overflow() -> InputError:
    return InputError(
        "the features or weights are so large that their squares overflow float64. Rescale them."
    )
