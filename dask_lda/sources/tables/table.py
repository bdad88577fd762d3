"""What a table of any format gives: named columns, in pieces that can be read alone."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_lda.core.arrays import Array
from dask_lda.core.rows import Naming
from dask_lda.errors import InputError
from dask_lda.sources.tables.files import Place


class Piece(ABC):
    """A run of rows, such as a row group. `n_rows` is None until they are counted."""

    file: str
    n_rows: int | None
    n_bytes: int

    @abstractmethod
    def batches(self, columns: Sequence[str], row_bytes: int) -> Iterator[pa.Table]:
        """The columns as Arrow tables or record batches, a few megabytes at a time.

        `row_bytes` is the size of a decoded row.
        """

    @abstractmethod
    def identity(self) -> str:
        """A text that changes whenever these rows may have, and that does not depend on other files."""

    @property
    def name(self) -> str:
        return self.file


@dataclass(frozen=True)
class Conversion:
    """How a column becomes numbers or labels. These columns have types; see `CellConversion` for text."""

    def numbers(self, column: Any, name: str, naming: Naming, positions: range) -> Any:
        return column

    def labels(self, column: Any, name: str, naming: Naming, positions: range) -> Any:
        return column


@dataclass(repr=False)
class Table:
    """`types` has, for each column, the types that it has in the files.

    `row_names` are columns, such as an index or a partition key, that are features only if asked for.
    """

    place: Place
    name: str
    format: str
    types: Mapping[str, Sequence[pa.DataType]]
    pieces: Sequence[Piece]
    row_names: Sequence[str] = ()
    conversion: Conversion = field(default_factory=Conversion)
    has_header: bool = True
    hint: str = ""  # what else may explain an absent column
    facts: dict[str, Any] = field(default_factory=dict)  # how it is stored, for people

    def describe_columns(self) -> dict[str, str]:
        return {name: " or ".join(map(str, kinds)) for name, kinds in self.types.items()}

    def require(self, name: str) -> None:
        if name not in self.types:
            present = ", ".join(map(repr, list(self.types)[:20])) + ", ..." * (len(self.types) > 20)
            raise InputError(f"there is no column {name!r} in {self.name}. It has: {present}.{self.hint}")

    def kept_type(self, name: str) -> pa.DataType:
        try:
            schemas = [pa.schema([(name, kind)]) for kind in self.types[name]]
            return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        except pa.ArrowException:
            kinds = " and ".join(map(str, self.types[name]))
            raise InputError(f"the files in {self.name} disagree on the type of {name!r}: {kinds}.") from None

    def feature_types(self, name: str) -> list[np.dtype[Any]]:
        return [feature_dtype(kind, name) for kind in self.types[name]]

    def width(self, name: str) -> int | None:
        """The length of a list column; None for any other."""
        return None


def is_list(kind: pa.DataType) -> bool:
    return isinstance(storage_type(kind), pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def storage_type(kind: pa.DataType) -> pa.DataType:
    """The type of the values, without a dictionary or an extension such as a tensor round them."""
    return kind.value_type if pa.types.is_dictionary(kind) else getattr(kind, "storage_type", kind)


def not_numbers(name: Any, kind: Any) -> InputError:
    return InputError(
        f"column {name!r} has type {kind}, but features must be numbers. Leave it out: drop it, name it in "
        "exclude (--exclude) or keep (--keep), or list the features (--features)."
    )


def feature_dtype(kind: pa.DataType, name: str) -> np.dtype[Any]:
    values = storage_type(kind).value_type if is_list(kind) else storage_type(kind)
    if pa.types.is_floating(values):
        return np.dtype(f"f{values.byte_width}")
    checks = (pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal, pa.types.is_null)
    if any(check(values) for check in checks):
        return np.dtype(float)  # which leaves room for NaN
    raise not_numbers(name, kind)


def _plain(column: Any) -> Any:
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return getattr(column, "storage", column)


def as_floats(column: Any) -> Array:
    """Without a copy where possible. Nulls become NaN."""
    column = _plain(column)
    if not pa.types.is_floating(column.type):
        column = column.cast(pa.float64(), safe=False)
    values: Array = column.to_numpy(zero_copy_only=False)
    return values


def as_vectors(column: Any, width: int, name: str, naming: Naming, positions: range) -> Array:
    """A list column as (rows, width). A null list becomes a row of NaN."""
    column = _plain(column)
    lengths = pc.list_value_length(column).fill_null(width).to_numpy()
    if (wrong := lengths != width).any():
        row = int(wrong.argmax())
        raise InputError(
            f"{naming.row(positions[row])} has {lengths[row]:,} values in {name!r}, "
            f"but other rows have {width:,}. All must have the same number."
        )
    values = as_floats(column.flatten()).reshape(-1, width)
    if not column.null_count:
        return values
    filled = np.full((len(column), width), np.nan, values.dtype)
    filled[column.is_valid().to_numpy(zero_copy_only=False)] = values
    return filled


def as_labels(column: Any) -> Array:
    """A column as NumPy values. Null integers and booleans are masked, so that they keep their type."""
    column = _plain(column)
    if is_text(storage_type(column.type)):  # one Python string for each class, not for each row
        coded = column.dictionary_encode()
        texts = np.array([*coded.dictionary.to_pylist(), None], object)
        found: Array = texts[coded.indices.cast(pa.int64()).fill_null(-1).to_numpy()]
        return found
    column = column.cast(storage_type(column.type))
    if column.null_count and (pa.types.is_integer(column.type) or pa.types.is_boolean(column.type)):
        filled = column.fill_null(pa.scalar(0).cast(column.type)).to_numpy(zero_copy_only=False)
        return np.ma.MaskedArray(filled, column.is_null().to_numpy(zero_copy_only=False))
    return np.asarray(column.to_numpy(zero_copy_only=False))
