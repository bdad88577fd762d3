"""A second table, whose rows are looked up by key, for any input whose keys can be had as Arrow arrays."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dask_lda.core.arrays import Array
from dask_lda.core.hashing import hash_integers
from dask_lda.core.limits import ALWAYS_FITS, format_size, machine_memory, require_memory
from dask_lda.errors import InputError
from dask_lda.sources.arrow import Values, is_text, is_uuid, plain_type
from dask_lda.sources.location import Input, as_names
from dask_lda.sources.selection import Columns
from dask_lda.sources.tables.pieces import InputTable
from dask_lda.stores.digest import digest

HASHED_ROWS = 2**18
ROW_BYTES = 32  # a guess, which only sets the size of a batch
COPIES, WORKER_COPIES = 3, 2  # while the table is sorted, and while it is received

# The stages of a job open the same table, and share it while any of them holds it.
_loaded: WeakValueDictionary[str, "Lookup"] = WeakValueDictionary()


def _codes(keys: Sequence[Values], seed: int) -> Array:
    """An integer for each row. That of one key of whole numbers is the key itself."""
    if len(keys) == 1 and keys[0].type == pa.int64():
        return np.asarray(keys[0].fill_null(0))
    codes = np.zeros(len(keys[0]), np.uint64)
    for start, key in itertools.product(range(0, len(codes), HASHED_ROWS), keys):
        part, values = codes[start : start + HASHED_ROWS], key.slice(start, HASHED_ROWS).drop_null()
        hashes = pd.util.hash_array(np.asarray(values), hash_key=f"{seed:016}", categorize=False)
        part[np.asarray(key.slice(start, HASHED_ROWS).is_valid())] ^= hashes
        part[:] = hash_integers(part, seed)
    return codes.view(np.int64)


@dataclass(frozen=True, repr=False, eq=False)
class Lookup:
    """The joined rows, in the order of their keys' `codes`. It is large: put it into a graph once.

    `keys` tell a match from another key of the same code. There are none if the codes are the keys.
    """

    on: Mapping[str, pa.DataType]
    codes: Array
    seed: int
    keys: pa.RecordBatch | None
    rows: pa.RecordBatch

    @classmethod
    def of(cls, table: pa.Table, on: Mapping[str, pa.DataType], place: str) -> "Lookup":
        for name in on:
            table = table.filter(table[name].is_valid()) if table[name].null_count else table
        if not len(table):
            raise InputError(f"{place} has no row with a key.")
        keys, rows = table.select([*on]), table.drop_columns([*on]).combine_chunks().to_batches()[0]
        for seed in itertools.count():
            codes = _codes(keys.columns, seed)
            order = np.argsort(codes, kind="stable" if (codes[1:] >= codes[:-1]).all() else None)
            codes = codes[order]
            if not len(repeats := np.flatnonzero(codes[1:] == codes[:-1])):
                break
            first, second = keys.take(order[repeats[0] : repeats[0] + 2]).to_pylist()
            if first == second:
                raise InputError(
                    f"{place} has the key {first} more than once (repeats in all: {len(repeats):,}). "
                    "Keep one row for each key, or join on more columns (on=, --on)."
                )
        are_codes = [*on.values()] == [pa.int64()]
        kept = None if are_codes else keys.combine_chunks().to_batches()[0].take(order)
        return cls(on, codes, seed, kept, rows.take(order))

    def matched(self, columns: Columns) -> pa.RecordBatch:
        """For each row of the key columns, the joined row; with nulls where there is none."""
        keys = [columns[name].cast(kind, safe=False) for name, kind in self.on.items()]
        codes = _codes(keys, self.seed)
        order, at = np.argsort(codes), np.empty(len(codes), np.intp)
        at[order] = np.searchsorted(self.codes, codes[order])  # in order, the search stays in the cache
        at = np.minimum(at, len(self.codes) - 1)
        found = self.codes[at] == codes
        for name, key in zip(self.on, keys, strict=True):
            same = key.is_valid() if self.keys is None else pc.equal(key, self.keys[name].take(at))
            found &= np.asarray(same.fill_null(False))
        rows = self.rows.take(pa.array(at, mask=~found))
        kinds = (kind if is_uuid(kind) else plain_type(kind) for kind in rows.schema.types)
        return rows.cast(pa.schema(zip(rows.schema.names, kinds, strict=True)))


def values_digest(rows: pa.RecordBatch | pa.Table) -> str:
    """Of rows that were `matched`. It does not depend on the joined table's other rows."""
    batches = pa.table(rows).to_batches()
    return digest(str(rows.schema.types), *(np.frombuffer(batch.serialize(), np.uint8) for batch in batches))


@dataclass(frozen=True, repr=False)
class Join:
    """A joined table that is not yet read. `on` has the types in which the keys are compared."""

    table: InputTable
    on: Mapping[str, pa.DataType]
    columns: Sequence[str]  # that it adds to the source
    shared: frozenset[str]  # the columns that the source has too

    def type_of(self, name: str) -> pa.DataType:
        return self.on[name] if name in self.on else self.table.value_type(name, keeps_zeros=True)

    def load(self, used: Sequence[str]) -> Lookup | None:
        """Its columns among all that are `used`. None if there is none."""
        if not (names := sorted({*used} & {*self.columns})):
            return None
        if both := self.shared.intersection(names):
            raise InputError(
                f"both the source and {self.table.name} have a column {min(both)!r}. Rename one; or, if the "
                "two are the same, join on it too (on=, --on)."
            )
        types = {name: self.type_of(name) for name in (*self.on, *names)}
        types |= {name: pa.uuid() for name in names if is_uuid(self.table.kept_type(name))}
        versions = [piece.identity() for piece in self.table.pieces]
        key = digest(versions, str(types), [*self.on], repr(self.table.parser([])))
        if (lookup := _loaded.get(key)) is None:
            lookup = Lookup.of(pa.concat_tables(self._parts(types)), self.on, self.table.name)
        if versions and None not in versions:
            _loaded[key] = lookup
        return lookup

    def _parts(self, types: Mapping[str, pa.DataType]) -> Iterator[pa.Table]:
        """The first rows show whether all will fit, if their number is known."""
        parser, room = self.table.parser([]), None
        n_rows, n_read, n_bytes = sum(piece.n_rows or 0 for piece in self.table.pieces), 0, 0
        for piece in self.table.reading([*types]).pieces:
            for batch in piece.batches([*types], ROW_BYTES):
                columns = {}
                for name, kind in types.items():
                    values = parser.values(batch[name], name, kind).cast(kind, safe=False)
                    columns[name] = (
                        values.dictionary_encode() if is_text(kind) and name not in self.on else values
                    )
                yield (part := pa.table(columns))
                n_read, n_bytes = n_read + len(part), n_bytes + part.nbytes
                size = n_bytes * max(n_rows, n_read) / max(1, n_read)
                if COPIES * size > ALWAYS_FITS:
                    require_memory(
                        COPIES * size,
                        f"joining {self.table.name}, which has {'' if n_rows else 'at least '}"
                        f"{max(n_rows, n_read):,} rows in {format_size(size)} and goes to each worker,",
                        "Give a table of fewer rows, or write its columns into the source.",
                        room := room or _least_memory(),
                    )


def _least_memory() -> int:
    """Of this process and, in proportion to what they need, of the workers of any cluster."""
    from distributed import default_client

    limits = [machine_memory()]
    with suppress(ValueError):
        workers = default_client().scheduler_info(n_workers=-1)["workers"]
        limits += filter(
            None, ((worker["memory_limit"] or 0) * COPIES // WORKER_COPIES for worker in workers.values())
        )
    return min(limits)


def _is_whole(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or (pa.types.is_decimal(kind) and kind.scale == 0))


def _key_type(name: str, ours: Sequence[pa.DataType | None], table: InputTable) -> pa.DataType:
    """A partition key is its text, or else what that stands for. The cells of a text file take any type."""
    theirs = [table.kept_type(name), table.value_type(name)] if table.is_typed else [None]
    for pair in itertools.product(ours, theirs):
        if not (kinds := [plain_type(kind) for kind in pair if kind is not None]):
            return pa.int64() if table.value_type(name, keeps_zeros=True) == pa.int64() else pa.large_string()
        if all(map(pa.types.is_integer, kinds)):
            return pa.int64()
        if pa.date32() in kinds and (times := [*filter(pa.types.is_timestamp, kinds)]) and not times[0].tz:
            return times[0]
        with suppress(pa.ArrowException):
            if len({*map(_is_whole, kinds)}) == 1 and not pa.types.is_nested(kinds[0]):
                schemas = [pa.schema([(name, kind)]) for kind in kinds]
                return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    raise InputError(
        f"the key {name!r} has type {ours[0]} in the source, but {table.kept_type(name)} in {table.name}. "
        "Convert one, so that both hold whole numbers or both hold text."
    )


def open_join(
    location: Input, types: Mapping[str, pa.DataType | None], keys: Mapping[str, pa.DataType] | None = None
) -> Join | None:
    """`types` has the source's columns: with None for one of a text file, which has no type of its own.

    `keys` are its partition keys. Where the joined table is partitioned by one too, the source's counts.
    """
    from dask_lda.sources.tables.opening import find_table

    if location.join is None and location.on is None:
        return None
    if location.join is None or not location.on:
        raise InputError("join (--join) and on (--on) go together: give a table, and the name of its key.")
    joined = location.join
    joined = joined if isinstance(joined, Input) else Input(joined, storage_options=location.storage_options)
    if joined.filters or joined.newest or joined.join is not None:
        raise InputError(
            "a joined table takes no filters, newest or join. Those of the source may name its columns."
        )
    if (table := find_table(joined)) is None:
        raise InputError(f"join must be a table, but {joined} is not one.")
    on = table.contents().named(as_names(location.on))
    if absent := [name for name in on if name not in types]:
        raise InputError(f"the source has no key {absent[0]!r} to join on. It has: {[*types][:20]}.")
    keys = keys or {}
    kinds = {name: _key_type(name, [types[name], keys.get(name, types[name])], table) for name in on}
    columns = [name for name in table.types if name not in on and not (name in keys and name in table.keys)]
    return Join(table, kinds, columns, frozenset(types))
