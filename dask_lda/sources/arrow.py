"""Arrow columns and their types, as features and labels."""

import uuid
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_lda.core.arrays import Array
from dask_lda.core.rows import MessageNames
from dask_lda.errors import InputError

Values: TypeAlias = pa.Array | pa.ChunkedArray


def is_list(kind: pa.DataType) -> bool:
    return isinstance(storage_type(kind), pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_uuid(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.uuid"


def storage_type(kind: pa.DataType) -> pa.DataType:
    """The type of the values, without a dictionary or an extension such as a tensor round them."""
    return kind.value_type if pa.types.is_dictionary(kind) else getattr(kind, "storage_type", kind)


def plain_type(kind: pa.DataType) -> pa.DataType:
    """One type for each kind of text, in which Arrow can do all that it can."""
    kind = storage_type(kind)
    return pa.large_string() if is_text(kind) else pa.large_binary() if kind == pa.binary_view() else kind


def feature_dtype(kind: pa.DataType) -> str | None:
    values = kind.value_type if is_list(kind) else kind
    if pa.types.is_floating(values):
        return f"f{values.byte_width}"
    checks = (pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal, pa.types.is_null)
    return "f8" if any(check(values) for check in checks) else None  # which leaves room for NaN


def one_array(column: Values) -> pa.Array:
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return getattr(column, "storage", column)


def rows_where(batch: pa.Table, mask: Array) -> pa.Table:
    if mask.all():
        return batch
    if not batch.num_columns:  # Arrow would keep no count of its rows
        return batch.slice(0, int(mask.sum()))
    views = (pa.string_view(), pa.binary_view())  # which not every version of Arrow can filter
    schema = [each.with_type(plain_type(each.type)) if each.type in views else each for each in batch.schema]
    return batch.cast(pa.schema(schema)).filter(mask)


def as_floats(column: Values) -> Array:
    """Without a copy where possible. Nulls become NaN."""
    column = one_array(column)
    if not pa.types.is_floating(column.type):
        column = column.cast(pa.float64(), safe=False)
    values: Array = column.to_numpy(zero_copy_only=False)
    return values


def as_vectors(column: Values, width: int, name: str, naming: MessageNames, positions: range) -> Array:
    """A list column as (rows, width). A null list becomes a row of NaN."""
    column = one_array(column)
    if pa.types.is_null(column.type):
        return np.full((len(column), width), np.nan)
    if getattr(column.type, "list_size", None) != width:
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


def _as_name(value: str | bytes | None, is_a_uuid: bool) -> object:
    """Other bytes are text, as Impala stores it."""
    if not isinstance(value, bytes):
        return value
    return uuid.UUID(bytes=value) if is_a_uuid else value.decode(errors="backslashreplace")


def as_labels(column: Values) -> Array:
    """A column as NumPy values. Null integers and booleans are masked, so that they keep their type."""
    are_uuids, column = is_uuid(column.type), one_array(column)
    kind = storage_type(column.type)
    if pa.types.is_decimal(kind):  # as databases export whole numbers
        kind = pa.float64() if kind.scale else pa.int64()
    elif is_text(kind) or are_uuids or kind in (pa.binary(), pa.large_binary(), pa.binary_view()):
        coded = column.dictionary_encode()  # one Python object for each class, not for each row
        names = [_as_name(value, are_uuids) for value in coded.dictionary.to_pylist()]
        codes = coded.indices.cast(pa.int64()).fill_null(-1).to_numpy()
        found: Array = np.array([*names, None], object)[codes]
        return found
    column = column.cast(kind)
    if column.null_count and (pa.types.is_integer(column.type) or pa.types.is_boolean(column.type)):
        filled = column.fill_null(pa.scalar(0).cast(column.type)).to_numpy(zero_copy_only=False)
        return np.ma.MaskedArray(filled, column.is_null().to_numpy(zero_copy_only=False))
    return np.asarray(column.to_numpy(zero_copy_only=False))
