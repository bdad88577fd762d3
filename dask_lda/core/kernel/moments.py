"""Running sums about fixed class centres."""

import copy

import numpy as np

from dask_lda.core.arrays import Array, dense, means_by_class
from dask_lda.core.kernel.products import CodedRows, Multiplier, UnsuitedRowsError
from dask_lda.core.labels import require_discrete, unite
from dask_lda.core.limits import require_room_for_classes

SAMPLE_ROWS = 2048
# The scatter is the products less the drift; past this share, the subtraction would cost over 4 bits.
MOST_DRIFT = 15 / 16


class Moments:
    """Weights, sums and products of rows about one fixed centre for each class.

    Moving the centres costs K·d², so they stay where a class's first rows put them. That is as
    accurate as centring on the means while the means stay near; `add` notices when they do not.

    With `comes_once`, rows are added only if the multiplier vouches for them, and so leave no doubt.
    """

    def __init__(self, multiplier: Multiplier, per_class: bool, comes_once: bool = False) -> None:
        self.multiplier, self.per_class, self._comes_once = multiplier, per_class, comes_once
        self.classes: Array = np.empty(0)
        self.counts = np.zeros(0)
        self.centres, self.sums = np.zeros((2, 0, multiplier.width))
        self.products = np.zeros((0,) * per_class + (multiplier.width,) * 2)
        self.n_rows = 0
        self._most_drift = np.zeros(multiplier.width)

    def place(self, classes: Array, means: Array) -> None:
        """Centre the first classes, if their means are known already."""
        slots, _ = self._slots_for(classes)
        self.centres[slots] = self.multiplier.centres_near(means)

    def add(self, classes: Array, rows: CodedRows, surely: bool = False) -> None:
        """Add rows whose codes refer to `classes`, or raise and add none.

        With `surely`, the centres are the exact means, and only what is not finite is refused.
        """
        slots, is_new = self._slots_for(classes)
        if is_new.any():
            self.centres[slots[is_new]] = self.multiplier.centres_near(_means_of(rows, is_new, surely))
        everyone = slice(None) if len(slots) == len(self.classes) else slots
        multiply = self.multiplier.products_by_class if self.per_class else self.multiplier.products
        sums, products = multiply(rows, self.centres[everyone])
        counts = np.bincount(rows.codes, rows.weights, len(slots))
        squares = np.einsum("...ii->...i", products)
        if not np.isfinite(squares).all():
            raise UnsuitedRowsError("the squares are not finite")
        if not surely and not self.multiplier.is_exact and self._drifts(slots, counts, sums, squares):
            raise UnsuitedRowsError("the class means have moved")

        def added_to(moments: Moments) -> Moments:
            moments.counts[everyone] += counts
            moments.sums[everyone] += sums
            moments.products[everyone if self.per_class else ...] += products
            moments.n_rows += len(rows)
            return moments

        if self._comes_once:
            self.multiplier.vouch(lambda: added_to(self._copy()).finish()[-1])
        added_to(self)

    def _copy(self) -> "Moments":
        return copy.deepcopy(self, {id(shared): shared for shared in (self.multiplier, self.classes)})

    def _slots_for(self, classes: Array) -> tuple[Array, Array]:
        """Where each class is kept, and a mask of those for which room had to be made."""
        union, slots = unite([self.classes, classes])
        old_slots, slots = slots[: len(self.classes)], slots[len(self.classes) :]

        def spread_out(values: Array) -> Array:
            wider = np.zeros((len(union), *values.shape[1:]))
            wider[old_slots] = values
            return wider

        if len(union) > len(self.classes):
            require_discrete(classes)
            require_room_for_classes(len(union), self.multiplier.n_features, self.per_class)
            self.centres, self.counts, self.sums = map(spread_out, (self.centres, self.counts, self.sums))
            if self.per_class:
                self.products = spread_out(self.products)
        self.classes, is_new = union, np.ones(len(union), bool)
        is_new[old_slots] = False
        return slots, is_new[slots]

    def _drifts(self, slots: Array, counts: Array, sums: Array, squares: Array) -> bool:
        """Whether, with these added, the means' distance from the centres would dominate the squares."""
        if self.per_class:
            squares = squares + np.einsum("kii->ki", self.products)[slots]
            drift = (self.sums[slots] + sums) ** 2 / (self.counts[slots] + counts)[:, None]
            return not (drift <= MOST_DRIFT * squares).all()
        own = slice(self.multiplier.n_features)
        allowed = MOST_DRIFT * (self.products.diagonal() + squares)[own]
        self._most_drift += _drift(sums, counts)  # a bound, which spares most blocks a pass over all classes
        if not (self._most_drift[own] <= allowed).all():
            all_sums, all_counts = self.sums.copy(), self.counts.copy()
            all_sums[slots] += sums
            all_counts[slots] += counts
            self._most_drift = _drift(all_sums, all_counts)
        return not (self._most_drift[own] <= allowed).all()

    def finish(self) -> tuple[Array, Array, Array, Array]:
        """The classes that have rows, their counts and means, and the scatter about those means."""
        seen = slice(None) if self.counts.all() else self.counts > 0
        products = self.products[seen] if self.per_class else self.products
        means, scatter = self.multiplier.about_means(
            self.centres[seen], self.counts[seen], self.sums[seen], products
        )
        return self.classes[seen], self.counts[seen], means, scatter


def _drift(sums: Array, counts: Array) -> Array:
    drift: Array = (1 / np.where(counts > 0, counts, 1)) @ np.square(sums, dtype=float)
    return drift


def sample_of(rows: CodedRows, wanted: Array, size: float) -> CodedRows:
    """About `size` rows, evenly spaced, with some of every wanted class. They are dense, and coded afresh."""
    chosen = np.arange(len(rows)) if wanted.all() else np.flatnonzero(wanted[rows.codes])
    if size < len(chosen):
        one_of_each = np.zeros(len(wanted), np.intp)
        one_of_each[rows.codes[chosen]] = chosen
        chosen = np.union1d(
            chosen[np.linspace(0, len(chosen) - 1, int(size), dtype=np.intp)], one_of_each[wanted]
        )
    sample = rows.take(chosen)
    return CodedRows(dense(sample.features), (np.cumsum(wanted) - 1)[sample.codes], sample.weights)


def _means_of(rows: CodedRows, wanted: Array, from_all_rows: bool) -> Array:
    n_classes = int(wanted.sum())
    whole = from_all_rows and isinstance(rows.features, np.ndarray)
    sample = sample_of(rows, wanted, np.inf if whole else max(SAMPLE_ROWS, 2 * n_classes))
    return means_by_class(sample.features, sample.codes, n_classes, sample.weights)
