"""Score every fold's models on its held-out rows, for every setting and number of components, in one pass."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse

from dask_lda.core.arrays import Array, column_squares, convert, dense, tiles
from dask_lda.core.labels import positions_in
from dask_lda.core.limits import require_memory
from dask_lda.core.reductions.confusion import count_pairs, weights_of
from dask_lda.core.reductions.folds import NEVER_HELD_OUT, FoldAssignment, split_by
from dask_lda.core.rows import RowBlock
from dask_lda.core.rules.screening import best_two, rounding_share
from dask_lda.core.solvers.linear import directions_for, solve
from dask_lda.core.solvers.regularise import SolveOptions
from dask_lda.core.statistics import ClassStatistics, merge
from dask_lda.errors import InputError, TooFewClassesError

TILE_VALUES = 2**17
# Each number of components costs a score for every row, setting and class.
MOST_SCORES = 2**31
ALWAYS_EVERY_COUNT = 16


@dataclass(frozen=True, repr=False)
class FoldModels:
    """The models of one training fold under S settings, each with all its r directions."""

    centre: Array  # (d,)
    scale: Array  # (d,) powers of two that bring the features to like sizes
    directions: Array  # (S · r, d) for the features so scaled
    class_points: Array  # (S, K, r) the class means in the space of the scores
    log_priors: Array  # (K,)

    @classmethod
    def fit(
        cls, training: ClassStatistics, settings: Sequence[SolveOptions], n_directions: int
    ) -> "FoldModels":
        directions = np.zeros((len(settings), n_directions, training.n_features))
        used = directions_for(training, settings[0])
        for own, options in zip(directions, settings, strict=True):
            in_full = replace(options, n_components=None, min_eigenvalue=None, criterion="ratio_trace")
            model = solve(training, in_full, used)
            own[: model.scalings.shape[1]] = model.scalings.T
        points = (training.means - model.centre) @ directions.transpose(0, 2, 1)
        points[:, training.counts == 0] = 0
        with np.errstate(divide="ignore"):  # finite, because BLAS may multiply it by its own padding
            log_priors = np.maximum(np.log(model.priors), -1e300)
        scale = np.zeros(training.n_features)
        scale[used.columns] = np.exp2(-np.round(np.log2(used.total / training.total_weight) / 2))
        scaled = directions.reshape(-1, len(scale)) / np.where(scale > 0, scale, 1)
        return cls(model.centre, scale, scaled, points, log_priors)

    @np.errstate(over="ignore", invalid="ignore")
    def score(
        self, block: RowBlock, truth: Array, weights: Array, counts: Sequence[int]
    ) -> tuple[Array, Array]:
        """(S, n) the predictions; and (S, len(counts)) the weight that is right with so many components."""
        n_settings, n_classes, n_directions = self.class_points.shape
        offsets = self.log_priors[:, None] - np.cumsum(self.class_points**2, axis=2) / 2
        # The offsets meet a row of ones in the scores, so that each rule is one product.
        rules = [
            np.concatenate([offsets[:, :, k - 1 : k], self.class_points[:, :, :k]], axis=2) for k in counts
        ]
        lengths = column_squares(self.directions.T).reshape(n_settings, n_directions, 1)
        reach = np.sqrt((self.class_points**2 @ lengths).max())
        largest_offset = np.abs(offsets[:, self.log_priors > -1e30]).max()
        predictions = np.empty((n_settings, len(block)), np.intp)
        right = np.empty((n_settings, len(counts), len(block)), bool)

        # All rows are judged in float32, and the close calls again in float64.
        pending = np.arange(len(block))
        for dtype in (np.float32, np.float64):
            matrices = [
                np.maximum(matrix, np.finfo(dtype).min / 4).astype(dtype)
                for matrix in (self.directions, *rules)
            ]
            is_close = np.zeros(len(pending), bool)
            for tile in tiles(len(pending), max(128, TILE_VALUES // (n_settings * n_classes))):
                rows = tile if len(pending) == len(block) else pending[tile]
                centred = convert(dense(block.features[rows]), float, self.centre)
                standard = convert(np.multiply(centred, self.scale, out=centred), dtype)
                predictions[:, rows], right[:, :, rows], closest = _judge(standard, truth[rows], *matrices)
                doubt = reach * np.sqrt(np.vecdot(standard, standard)) + largest_offset
                is_close[tile] = ~(closest > rounding_share(len(self.scale)) * doubt)
            pending = pending[is_close]
        return predictions, right @ weights


def _judge(rows: Array, truth: Array, directions: Array, *rules: Array) -> tuple[Array, Array, Array]:
    """The last rule's predictions; whether each rule is right; and each row's narrowest margin."""
    n_settings = len(rules[0])
    scores = np.ones((n_settings, rules[-1].shape[2], len(rows)), rows.dtype)
    scores[:, 1:] = (directions @ rows.T).reshape(n_settings, -1, len(rows))
    margins = np.empty((n_settings, len(rules), len(rows)), rows.dtype)
    true_cells = truth * len(rows) + np.arange(len(rows))
    for column, rule in enumerate(rules[:-1]):
        by_class = rule @ scores[:, : rule.shape[2]]
        own = by_class.reshape(n_settings, -1).take(true_cells, axis=1)
        by_class.reshape(n_settings, -1)[:, true_cells] = -np.inf
        margins[:, column] = own - by_class.max(axis=1)
    predictions, highest, runner_up = best_two(scores.transpose(0, 2, 1) @ rules[-1].transpose(0, 2, 1))
    margins[:, -1] = highest - runner_up
    right = margins >= 0
    right[:, -1] = predictions == truth
    return predictions, right, np.abs(margins).min(axis=(0, 1))


@dataclass(frozen=True)
class FoldScores:
    right: Array  # (folds, S, counts) the weight predicted rightly
    totals: Array  # (folds,) the weight held out
    confusions: Any  # sparse (S · K, K), over all folds


@dataclass(frozen=True, repr=False)
class ScoreFolds:
    """The reduction to `FoldScores`."""

    assignment: FoldAssignment
    models: Sequence[FoldModels]
    classes: Array
    component_counts: Sequence[int]
    class_weights: Array  # (folds, K) what a row counts for in the scores

    @classmethod
    def prepare(
        cls,
        assignment: FoldAssignment,
        folds: Mapping[int, ClassStatistics],
        whole: ClassStatistics,
        settings: Sequence[SolveOptions],
        balanced: bool,
        each: Callable[..., Iterable[FoldModels]] = map,
    ) -> "ScoreFolds":
        n_classes, n_features = whole.means.shape
        n_directions = min(n_classes - 1, n_features)
        require_memory(
            3 * 8 * assignment.n_folds * len(settings) * n_directions * (n_features + n_classes),
            f"the models of {assignment.n_folds} folds and {len(settings)} settings",
            "Ask for fewer of either.",
        )
        class_weights = np.ones((assignment.n_folds, n_classes))

        def without(held_out: int) -> FoldModels:
            if balanced:
                own = folds[held_out]
                class_weights[held_out, positions_in(whole.classes, own.classes)] = 1 / own.counts
            training = merge([statistics for fold, statistics in folds.items() if fold != held_out])
            if len(training.classes) < n_classes:
                training = training.with_classes(whole.classes)
            try:
                return FoldModels.fit(training, settings, n_directions)
            except TooFewClassesError as error:
                raise InputError(f"without fold {held_out} there is nothing to train on: {error}") from None

        models = list(each(without, range(assignment.n_folds)))
        counts = list(range(1, n_directions + 1))
        cost = whole.n_rows * len(settings) * n_classes * n_directions
        if n_directions > ALWAYS_EVERY_COUNT and cost * max(1, n_directions // 64) > MOST_SCORES:
            counts = [count for count in counts if count.bit_count() == 1 or count == n_directions]
        return cls(assignment, models, whole.classes, counts, class_weights)

    def reduce(self, blocks: Iterable[RowBlock]) -> FoldScores:
        n_settings, n_classes, _ = self.models[0].class_points.shape
        right = np.zeros((len(self.models), n_settings, len(self.component_counts)))
        totals = np.zeros(len(self.models))
        confusions = scipy.sparse.csr_array((n_settings * n_classes, n_classes))
        for block in filter(len, blocks):
            for fold, rows in split_by(block, self.assignment.of_rows(block)):
                if fold == NEVER_HELD_OUT:
                    continue
                truth, weights = positions_in(self.classes, rows.labels), weights_of(rows)
                worth = weights * self.class_weights[fold, truth]
                predictions, fold_right = self.models[fold].score(rows, truth, worth, self.component_counts)
                right[fold] += fold_right
                totals[fold] += worth.sum()
                cells = (truth + n_classes * np.arange(n_settings)[:, None]).ravel()
                confusions += count_pairs(
                    cells, predictions.ravel(), np.tile(weights, n_settings), confusions.shape
                )
        return FoldScores(right, totals, confusions)

    def merge(self, parts: Sequence[FoldScores]) -> FoldScores:
        return FoldScores(
            np.sum([part.right for part in parts], axis=0),
            np.sum([part.totals for part in parts], axis=0),
            sum(part.confusions for part in parts),
        )

    def memory(self, n_rows: float) -> float:
        return sum(model.directions.nbytes + model.class_points.nbytes for model in self.models)
