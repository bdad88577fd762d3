"""Choosing rows by `filters` and `newest`, in any input whose columns can be had as Arrow arrays."""

import bisect
import csv
import datetime
import itertools
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dask_lda.core.arrays import Array
from dask_lda.errors import InputError
from dask_lda.sources.arrow import Values, is_text, plain_type

Columns: TypeAlias = Mapping[str, Values] | pa.Table | pa.RecordBatch
Bounds: TypeAlias = Callable[[str], tuple[Any, Any] | None]  # a column's least and greatest value, if known

COMPARISONS = {"!=": "not_equal", "<=": "less_equal", ">=": "greater_equal", "<": "less", ">": "greater"}
OPERATORS = ("==", "=", *COMPARISONS, "in", "not in")
TEXT_FORMS = (r"([^<>=!]+?)\s*(==?|!=|<=?|>=?)\s*(.+)", r"(.+?)\s+(not in|in)\s+[(\[]?(.+?)[)\]]?")
# Taken for a value, a second condition would leave these true of every row.
MORE_THAN_A_VALUE = dict.fromkeys(["in", "not in"], r"(?i)[<>=]|\s(and|or|&+|\|+)\s")
MORE_THAN_A_VALUE |= dict.fromkeys(COMPARISONS, MORE_THAN_A_VALUE["in"] + "|,")


@dataclass(frozen=True)
class Condition:
    """`values` has one value, unless the operator is "in" or "not in". They are of the type `kind`."""

    column: str
    operator: str
    values: tuple[Any, ...]
    kind: pa.DataType | None = None

    def __str__(self) -> str:
        shown = ", ".join(map(str, self.values[:5])) + ", ..." * (len(self.values) > 5)
        one = {"in": "==", "not in": "!="} if len(self.values) == 1 else {}
        return f"{self.column} {one.get(self.operator, self.operator)} {shown}"

    def typed(self, kind: pa.DataType) -> "Condition":
        kind = pa.float32() if kind == pa.float16() else plain_type(kind)
        wider = [pa.int64(), pa.float64()] if pa.types.is_integer(kind) else []  # as for `n < 2.5`
        for each in (kind, *wider):
            with suppress(pa.ArrowException, TypeError, ValueError, OverflowError):
                return replace(self, values=_as_types(self.values, each), kind=each)
        raise InputError(
            f"the filter '{self}' cannot be applied: {self.column!r} has type {kind}, and the value is "
            f"{', '.join(map(repr, self.values[:5]))}. Give a value of that type."
        )

    @cached_property
    def _array(self) -> pa.Array:
        """A list of ids may be long, and is compared with every piece."""
        return pa.array(self.values, self.kind)

    @cached_property
    def _sorted(self) -> list[Any] | None:
        """None if there is a null or NaN among them, of which bounds say nothing."""
        return None if pc.any(self._array.is_null(nan_is_null=True)).as_py() else sorted(self.values)

    def mask(self, column: Values) -> Array:
        column, values = column.cast(self.kind, safe=False), self._array
        if self.operator in COMPARISONS:
            met = pc.call_function(COMPARISONS[self.operator], [column, values[0]]).fill_null(False)
        else:
            met = pc.is_in(column, values)
        return np.asarray(pc.invert(met) if self.operator == "not in" else met)

    def may_hold(self, bounds: Bounds) -> bool:
        found = None if self.operator in ("!=", "not in") else bounds(self.column)
        if found is None or (values := self._sorted) is None:
            return True
        low, high = found
        with suppress(TypeError):  # a file may hold the column in another type
            if not low <= high:  # some writers take NaN for a bound
                return True
            if self.operator == "in":
                return bisect.bisect_left(values, low) < bisect.bisect_right(values, high)
            value = values[0]
            return bool(
                {"<": low < value, "<=": low <= value, ">": high > value, ">=": high >= value}[self.operator]
            )
        return True


def _as_types(values: tuple[Any, ...], kind: pa.DataType) -> tuple[Any, ...]:
    if (
        values
        and len({*map(type, values)}) == 1
        and not pa.types.is_timestamp(kind)
        and kind != pa.binary(16)
    ):
        _as_type(values[0], kind)  # what it refuses of one, it refuses of all
        with suppress(OverflowError):
            return tuple(pa.array(values).cast(kind).to_pylist())
    return tuple(_as_type(value, kind) for value in values)


def _as_type(value: Any, kind: pa.DataType) -> Any:
    if value is None:
        return None
    if kind == pa.binary(16) and isinstance(value, str | uuid.UUID):
        return uuid.UUID(str(value)).bytes
    if pa.types.is_timestamp(kind) and isinstance(value, str | datetime.date | np.datetime64):
        value = pd.Timestamp(value)
        value = value if value.tz else value.tz_localize(kind.tz)
        return pa.scalar(value, kind).as_py()
    if isinstance(value, int | float | np.number) and (is_text(kind) or pa.types.is_temporal(kind)):
        raise TypeError  # "10" would come before "9"
    return pa.scalar(value).cast(kind).as_py()


def _is_condition(given: Any) -> bool:
    """As against a list of conditions, which may be three texts."""
    if isinstance(given, str) or not isinstance(given, Sequence):
        return True
    return len(given) == 3 and isinstance(given[1], str) and _match(given[1]) is None


def _match(text: str) -> re.Match[str] | None:
    return next(filter(None, (re.fullmatch(form, text.strip()) for form in TEXT_FORMS)), None)


def _split(text: str) -> tuple[str, str, Any]:
    found = _match(text)
    if found is None or re.search(
        MORE_THAN_A_VALUE.get(found[2], "[<>=]"), re.sub(r"\"[^\"]*\"|'[^']*'", "", found[3])
    ):
        raise InputError(
            f'the filter {text!r} is not one condition, such as "split == train" or "day in 1,2". Give each '
            "condition apart, and put quotes round a value that looks like more."
        )
    column, operator, value = found.groups()
    quote = "'" if value.startswith("'") else '"'
    if "in" in operator:
        return (
            column,
            operator,
            [*map(str.strip, *csv.reader([value], quotechar=quote, skipinitialspace=True))],
        )
    return column, operator, value[1:-1] if value[0] == value[-1] == quote else value


def _condition(given: Any) -> Condition:
    parts = _split(given) if isinstance(given, str) else given
    if not isinstance(parts, Sequence) or not _is_condition(parts) or parts[1] not in OPERATORS:
        raise InputError(
            f"the filter {given!r} must be (column, operator, value), with one of the operators "
            f"{', '.join(OPERATORS)}. A list of them must all hold; of a list of such lists, one must."
        )
    column, operator, value = parts
    is_many = pd.api.types.is_list_like(value)
    if is_many != ("in" in operator) or (value is None and operator[0] in "<>"):
        raise InputError(
            f"the filter {given!r} needs {'a list of values' if 'in' in operator else 'one value'}."
        )
    if operator[0] == "=" or value is None:
        operator = "not in" if operator == "!=" else "in"
    values = sorted(value, key=repr) if is_many else [value]  # a set has another order in each process
    return Condition(str(column), operator, tuple(values))


def in_order(values: pa.Array, name: str) -> pa.Array:
    """Oldest first. Text is refused where its order would belie the numbers in it."""
    values = values.sort()
    if is_text(values.type) and len(pc.utf8_length(values).unique()) > 1:
        for earlier, later in itertools.pairwise(values.to_pylist()):
            if _padded(earlier) > _padded(later):
                raise InputError(
                    f"cannot tell the newest values of {name!r}, which is text: {earlier!r} comes before "
                    f"{later!r}. Make them all numbers or dates, or pad their numbers with zeros."
                )
    return values


def _padded(text: str) -> str:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), text)


@dataclass(frozen=True)
class Selection:
    """The rows that meet all the conditions of any one clause. By default, every row."""

    clauses: tuple[tuple[Condition, ...], ...] = ((),)

    @classmethod
    def parse(cls, filters: Any) -> "Selection":
        """From the forms that pandas and pyarrow take, in which a condition may also be a text."""
        if not filters:
            return cls()
        filters = [filters] if _is_condition(filters) else filters
        clauses = [filters] if any(map(_is_condition, filters)) else filters
        return cls(tuple(tuple(map(_condition, clause)) for clause in clauses))

    def __str__(self) -> str:
        return ", or ".join(" and ".join(map(str, clause)) for clause in self.clauses)

    def __and__(self, other: "Selection") -> "Selection":
        return Selection(tuple(ours + theirs for ours in self.clauses for theirs in other.clauses))

    def as_filters(self) -> list[list[tuple[str, str, Any]]]:
        return [
            [(c.column, c.operator, c.values if "in" in c.operator else c.values[0]) for c in clause]
            for clause in self.clauses
        ]

    @property
    def columns(self) -> list[str]:
        return [*dict.fromkeys(condition.column for clause in self.clauses for condition in clause)]

    @property
    def takes_all(self) -> bool:
        return () in self.clauses

    @property
    def takes_none(self) -> bool:
        return not self.clauses

    def typed(self, types: Mapping[str, pa.DataType]) -> "Selection":
        """With the values in their columns' types. Conditions on other columns are left out."""
        return Selection(
            tuple(
                tuple(each.typed(types[each.column]) for each in clause if each.column in types)
                for clause in self.clauses
            )
        )

    def mask(self, columns: Columns, n_rows: int) -> Array:
        selected = np.zeros(n_rows, bool)
        for clause in self.clauses:
            met = np.ones(n_rows, bool)
            for condition in clause:
                met &= condition.mask(columns[condition.column])
            selected |= met
        return selected

    def narrowed(self, keys: Mapping[str, pa.Scalar], bounds: Bounds = lambda column: None) -> "Selection":
        """What is left to ask of rows that all have these `keys`, and lie within these bounds."""

        def may_hold(each: Condition) -> bool:
            return (
                each.mask(pa.repeat(keys[each.column], 1))[0]
                if each.column in keys
                else each.may_hold(bounds)
            )

        possible = [clause for clause in self.clauses if all(map(may_hold, clause))]
        left = Selection(tuple(tuple(c for c in clause if c.column not in keys) for clause in possible))
        return Selection() if left.takes_all else left

    def with_newest(self, newest: Mapping[str, int], keys: pa.Table) -> "Selection":
        """`keys` has the columns of `newest`, of all rows or only the distinct ones.

        Conditions on those columns apply first, so that `day < 20` moves the window back. Others do not
        move it, so that every split of a table has the same one.
        """
        types = dict(zip(keys.schema.names, keys.schema.types, strict=True))
        keys, window = keys.filter(self.typed(types).mask(keys, len(keys))), []
        for name, count in newest.items():
            values = pc.unique(keys[name].cast(plain_type(types[name])))
            values = in_order(values.filter(pc.invert(values.is_null(nan_is_null=True))), name)
            if not len(values):
                raise self.nothing_selected(f"the values of {name!r}")
            window.append(Condition(name, ">=", (values[-count:][0].as_py(),)).typed(types[name]))
            keys = keys.filter(window[-1].mask(keys[name]))
        return Selection(tuple((*clause, *window) for clause in self.clauses))

    def nothing_selected(self, place: str) -> InputError:
        return InputError(f"the filter '{self}' selects no row of {place}. Check its values.")
