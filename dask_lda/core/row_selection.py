"""Which rows take part in a fit."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from dask_lda.core.arrays import Array
from dask_lda.core.labels import is_missing, matches
from dask_lda.core.rows import RowBlock
from dask_lda.errors import InputError
from dask_lda.options import FeatureDim


@dataclass(frozen=True)
class RowOptions:
    """The options that every reader of data shares."""

    feature_dim: FeatureDim = None
    ignore_label: Any = None
    missing: Literal["raise", "drop"] = "raise"
    absent_chunks: Literal["raise", "fill"] = "raise"
    every_row: bool = False  # whether labelled blocks keep the rows that take no part, as results need


def wanted_rows(block: RowBlock, options: RowOptions) -> tuple[Array | None, Counter[str]]:
    """Judge rows by label and weight alone, so that unwanted features need not be read.

    Return a mask, or None if every row is wanted, and the number left out for each reason.
    """
    left_out: Counter[str] = Counter()
    if block.labels is None or options.every_row:
        return None, left_out
    has_every_label = type(block.labels) is np.ndarray and block.labels.dtype.kind in "biu"
    if has_every_label and all(each is None for each in (block.weights, block.groups, options.ignore_label)):
        return None, left_out
    wanted = np.ones(len(block), bool)

    def leave_out(rows: Array, reason: str) -> None:
        if count := int(np.count_nonzero(rows & wanted)):
            left_out[reason] += count
            wanted[rows] = False

    def refuse(rows: Array, problem: str) -> None:
        if (rows := rows & wanted).any():
            raise InputError(f"{block.naming.row(block.positions[int(rows.argmax())])} {problem}")

    if options.ignore_label is not None:
        leave_out(matches(block.labels, options.ignore_label), "ignored_label")
    if block.weights is not None:
        refuse(block.weights < 0, "has a negative weight. Weights are frequencies, so at least 0.")
        refuse(~np.isfinite(block.weights), "has a weight that is NaN or infinite.")
        leave_out(block.weights == 0, "zero_weight")
    unlabelled = is_missing(block.labels)
    if options.missing == "raise":
        cause = "its key has no match in the joined table, or its label there is null"
        cause = cause if block.naming.are_labels_joined else "NaN, None or no-data"
        refuse(
            unlabelled,
            f'has a missing label ({cause}). Leave such rows out with missing="drop" (--missing drop).',
        )
    leave_out(unlabelled, "missing_label")
    if block.groups is not None:
        refuse(is_missing(block.groups), "has no group or fold.")
    return wanted if left_out else None, left_out


def keep_rows(block: RowBlock, wanted: Array | None, left_out: Counter[str], options: RowOptions) -> RowBlock:
    """Cut a labelled block down to the wanted rows that are complete."""
    if block.labels is None or options.every_row:
        return block
    if wanted is not None:
        block = block.take(np.flatnonzero(wanted))
    if options.missing == "drop" and (incomplete := block.incomplete_rows(allowed=True)) is not None:
        left_out = left_out + Counter(missing_feature=int(incomplete.sum()))
        block = block.take(np.flatnonzero(~incomplete))
    return replace(block, labels=np.ma.getdata(block.labels), left_out=block.left_out + left_out)


def select_rows(block: RowBlock, options: RowOptions) -> RowBlock:
    """Both steps, for a block whose features are already read."""
    return keep_rows(block, *wanted_rows(block, options), options)


def describe_left_out(left_out: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {reason.replace('_', ' ')}" for reason, count in sorted(left_out.items()))
