"""Labels of any type: finding the classes, matching them by value, and spotting missing ones."""

import contextlib
import datetime
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_lda.core.arrays import Array
from dask_lda.errors import InputError


def factorize(labels: Array) -> tuple[Array, Array]:
    """Return the sorted classes, and for each label its index among them."""
    if labels.dtype.kind in "iu" and len(labels):
        low, high = int(labels.min()), int(labels.max())
        if high - low <= 4 * len(labels) and high < 2**63:  # counting is far quicker than sorting
            codes = np.subtract(labels, low, dtype=np.intp, casting="unsafe")
            present = np.zeros(high - low + 1, bool)
            present[codes] = True
            classes = (np.flatnonzero(present) + low).astype(labels.dtype)
            return classes, codes if present.all() else (np.cumsum(present) - 1)[codes]
    if labels.dtype.kind in "OT":
        return _factorize_objects(labels.astype(object, copy=False))
    classes, codes = np.unique(labels, return_inverse=True)
    return classes, codes


def _factorize_objects(labels: Array) -> tuple[Array, Array]:
    import pandas as pd

    codes, found = pd.factorize(labels)
    if all(isinstance(label, int | float | np.number | np.bool_) for label in found):
        found = np.array(found.tolist())
    try:
        order = np.argsort(found)
    except TypeError:
        kinds = " and ".join(sorted({type(label).__name__ for label in found}))
        raise InputError(
            f"the labels mix types that cannot be ordered ({kinds}). Use one type: "
            "text_labels=True (--text-labels) reads a table's labels as text."
        ) from None
    return found[order], np.argsort(order)[codes]


def require_discrete(classes: Array) -> None:
    if classes.dtype.kind not in "fc":
        return
    continuous = classes[(classes != np.round(classes)) | ~np.isfinite(classes) | (classes.imag != 0)]
    if len(continuous):
        raise InputError(
            f"Unknown label type: the labels are continuous values such as {continuous[0]}, not classes. "
            "Bin them, or convert them to text if each value is a class."
        )


def unite(class_lists: Sequence[Array]) -> tuple[Array, Array]:
    """Merge lists of classes by value. Return the union, and the index in it of every entry in turn."""
    filled = [classes for classes in class_lists if len(classes)] or [class_lists[0]]
    kinds = {classes.dtype.kind for classes in filled}
    if len(kinds) > 1 and (not kinds <= set("biuf") or kinds == set("iu")):
        # NumPy would turn 1 into "1", and large integers of mixed sign into floats.
        filled = [classes.astype(object) for classes in filled]
    return factorize(np.concatenate(filled))


def positions_in(classes: Array, labels: Array) -> Array:
    """The index of each label among the classes, or −1 where it is none of them."""
    found, codes = factorize(labels)
    if len(classes) and len(found) and isinstance(classes[0], str) and found.dtype.kind in "biu":
        # One file may give as text the very labels that another gives as numbers or truth values.
        found = as_text(found)
    union, slots = unite([classes, found])
    positions = np.full(len(union), -1)
    positions[slots[: len(classes)]] = np.arange(len(classes))
    result: Array = positions[slots[len(classes) :]][codes]
    return result


def as_text(labels: Array) -> Array:
    if labels.dtype.kind == "O" and isinstance(next(labels.flat, None), bytes):
        return np.array([*map(_text_of, labels.flat)]).reshape(labels.shape)
    is_bytes = labels.dtype.kind == "S"
    return np.char.decode(labels, "utf-8", "backslashreplace") if is_bytes else labels.astype(str)


def listed(labels: Array) -> list[Any]:
    """The first few, for a message."""
    first: list[Any] = (as_text(labels[:20]) if labels.dtype.kind in "mM" else labels[:20]).tolist()
    return first


def is_missing(labels: Array) -> Array:
    values = np.ma.getdata(labels)
    missing: Array = np.ma.getmaskarray(labels)
    if values.dtype.kind in "fmM":
        missing = missing | np.isnan(values)
    elif values.dtype.kind == "O":
        import pandas as pd

        missing = missing | pd.isna(values)
    return missing


def matches(labels: Array, value: Any) -> Array:
    """Where the labels equal `value`, or one in a list. It may be text, as a command line gives it."""
    if isinstance(value, list | tuple | set | np.ndarray):
        return functools.reduce(
            np.logical_or, (matches(labels, each) for each in value), np.zeros(labels.shape, bool)
        )
    values = np.ma.getdata(labels)
    if values.dtype.kind in "biuf":
        number = _as_number(value)
        return is_missing(labels) if number != number else np.asarray(values == number)
    if value != value:
        return is_missing(labels)
    import pandas as pd

    if values.dtype.kind == "M" and isinstance(value, str | datetime.date):  # however it is spelt
        return np.asarray(
            values == np.datetime64(pd.to_datetime(value, format="ISO8601", errors="coerce").asm8)
        )
    # Each distinct label is made text once, since one long label would widen them all.
    codes, distinct = pd.factorize(
        values.ravel().astype(object) if values.dtype.kind in "ST" else values.ravel()
    )
    texts = as_text(distinct) if distinct.dtype.kind != "O" else [_text_of(label) for label in distinct]
    equal = [label == value or text == str(value) for label, text in zip(distinct, texts, strict=True)]
    found: Array = np.array([*equal, False])[codes].reshape(values.shape) & ~np.ma.getmaskarray(labels)
    return found


def _text_of(label: object) -> str:
    return label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)


def _as_number(value: Any) -> Any:
    if isinstance(value, str):
        for number_type in (int, float):
            with contextlib.suppress(ValueError):
                return number_type(value)
        return {"true": True, "false": False, "na": np.nan}.get(value.lower(), value)
    return value


def with_missing_label(classes: Array) -> Array:
    """The classes, and after them a label that is none of them: the prediction for an incomplete row."""
    kind = classes.dtype.kind
    if kind in "biu":
        below = min(-1, int(classes.min()) - 1)
        dtype = np.promote_types(classes.dtype, np.min_scalar_type(below))
        return np.array([*classes.tolist(), below], dtype if dtype.kind == "i" else object)
    if kind in "fmM":
        return np.append(classes, np.array("nan" if kind == "f" else "NaT").astype(classes.dtype))
    taken = set(as_text(classes).tolist())
    blank = next(text for size in range(len(taken) + 1) if (text := "?" * size) not in taken)
    return np.append(classes, blank.encode() if kind == "S" else blank)
