"""The columns that a job reads, and carries into `late` and `rejected`."""

from collections.abc import Callable, Iterable
from functools import partial
from operator import methodcaller

import pyarrow as pa

from engine._arrow.arrays import Int64s, int64_array, nulls_of
from engine._arrow.columns import column_type, find_column, read_column, search_fields
from engine._arrow.rows import plain, take
from engine._arrow.types import Array, Field, logical_type
from engine._errors import InputError
from engine._kernels.base.gather import gather
from engine._plan.measures import NUMERIC
from engine._plan.timing import gap_column, time_columns
from engine._plan.values import Values
from engine._sources.contract import Needs
from engine._sources.schemas import cast_column, refuse_new_columns, widen
from engine._spec.aggregates import ApproxDistinct, CountDistinct, Max, Min
from engine._spec.options import Options
from engine._spec.sieve import Sieve
from engine._times import Spelling

Getter = Callable[[pa.RecordBatch], Array]
ADDED_COLUMNS = ("_row", "_file", "_watermark", "_reason")


def value_columns(job: Options) -> list[str]:
    """The columns whose values the kernels read."""
    names = [*job.key, job.partition, *(each.column for each in job.aggregates.values())]
    return list(dict.fromkeys(name for name in names if name is not None))


def named_columns(job: Options) -> list[str]:
    """Every column that an option names, computed ones too."""
    names = [*time_columns(job).values(), gap_column(job), *value_columns(job), *(() if job.keep is True else job.keep)]
    return list(dict.fromkeys(name for name in names if name is not None))


def needs_of(job: Options, threads: int = 1) -> Needs:
    def inputs(names: Iterable[str | None]) -> list[str]:
        return [name for name in names if name is not None and name not in job.columns]

    def used_as(use: str, names: Iterable[str | None] = ()) -> frozenset[str]:
        """What is asked of a computed column that only copies another is asked of that one."""
        named = [*names, *(getattr(job.where.uses, use) if job.where else ())]
        copied = (each.uses.copied for name, each in job.columns.items() if name in named)
        return frozenset(inputs(named)).union(*copied, *(getattr(each.uses, use) for each in job.columns.values()))

    expressions = [*job.columns.values(), *([job.where] if job.where else [])]
    read = inputs([*named_columns(job), *((job.where and job.where.columns) or ())])
    read += [name for each in job.columns.values() for name in each.columns or ()]
    aggregates = job.aggregates.values()
    distinct = [each.column for each in aggregates if isinstance(each, CountDistinct | ApproxDistinct)]
    return Needs(
        columns=tuple(dict.fromkeys(read)),
        everything=job.keep is True or any(each.columns is None for each in expressions),
        labels=frozenset(inputs([*job.key, job.partition, *distinct])),
        times=frozenset(inputs(time_columns(job).values())),
        numbers=used_as(
            "numbers", [gap_column(job), *(each.column for each in aggregates if isinstance(each, NUMERIC))]
        ),
        ranked=used_as("ranked", [each.column for each in aggregates if isinstance(each, Min | Max)]),
        paired=used_as("ranked"),
        worded=used_as("worded"),
        threads=threads,
        side_by_side=job.align is not None,
        sieve=_sieve_of(job),
    )


def _sieve_of(job: Options) -> Sieve | None:
    if job.where is None or not job.where.columns:
        return None
    replaced = tuple(f"{name}." for name in job.columns)
    stored = tuple(name for name in job.where.columns if not f"{name}.".startswith(replaced))
    return Sieve(job.where, spelling_of(job), stored)


def spelling_of(job: Options) -> Spelling:
    columns = frozenset(time_columns(job).values())
    return Spelling(job.time_unit, job.time_format, job.time_zone, job.ambiguous, columns=columns)


def carried_fields(job: Options, schema: pa.Schema) -> pa.Schema:
    """The input columns of `late` and `rejected`, in the input's order. A nested field becomes a column."""
    needs = needs_of(job)
    if needs.everything:
        fields = list(schema)
    else:
        paths = sorted((find_column(schema, name), name) for name in needs.columns)
        fields = [pa.field(name, column_type(schema, path)) for path, name in paths]
    return pa.schema([_roomy(field) for field in fields if field.name not in ADDED_COLUMNS])


def _roomy(field: Field) -> Field:
    """Later batches may hold nulls, or more categories than the first one's indices can count."""
    if pa.types.is_dictionary(field.type) and field.type.index_type.bit_width < 32:
        field = field.with_type(pa.dictionary(pa.int32(), field.type.value_type, field.type.ordered))
    return field.with_nullable(True)


def _getter(schema: pa.Schema, name: str) -> tuple[Getter, pa.DataType]:
    path = find_column(schema, name)
    get: Getter = methodcaller("column", path[0]) if len(path) == 1 else partial(read_column, path=path)
    return get, column_type(schema, path)


def _check_change(name: str, planned: pa.DataType, given: pa.DataType) -> None:
    planned, given = logical_type(planned), logical_type(given)
    if planned != given and (pa.types.is_null(planned) or widen(planned, given) is None):
        raise InputError(
            f"The column {name!r} now has the type {given}, but the stream began with {planned}. "
            "Give every batch the same types, or state them with start(schema=...)."
        )


def _converted(name: str, array: Array, type: pa.DataType) -> Array:
    """A later batch may have another type, as long as each of its values fits the first."""
    if array.type == type:
        return array
    try:
        converted = plain(cast_column(array, logical_type(type)))
        return converted if converted.type == type else converted.cast(logical_type(type))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        cure = "State a type that holds them all, with start(schema=...)."
        if pa.types.is_integer(type) and pa.types.is_floating(array.type):
            cure = (
                "Its first batch had only whole numbers. Declare floats from the start, with "
                f"start(schema=pyarrow.schema([({name!r}, pyarrow.float64()), ...])), or write 1.0 for 1."
            )
        raise InputError(
            f"The column {name!r} now has the type {array.type}, with values that do not fit the {type} that the "
            f"stream began with: {error}. {cure}"
        ) from None


def value_getter(schema: pa.Schema, name: str, values: Values) -> Getter:
    """Reads a column of a batch with this schema as the kernels take it."""
    get, type = _getter(schema, name)
    if values.reads_in_place(type):
        return get
    _check_change(name, values.type, type)
    return lambda batch: values.adapt(_converted(name, get(batch), values.type))


def raw_getter(schema: pa.Schema, name: str) -> Getter:
    return _getter(schema, name)[0]


def typed_getter(schema: pa.Schema, name: str, type: pa.DataType) -> Getter:
    get, given = _getter(schema, name)
    if logical_type(given) == logical_type(type):
        return get
    _check_change(name, type, given)
    return lambda batch: _converted(name, get(batch), logical_type(type))


class Carrier:
    """Picks the carried columns out of batches of one schema."""

    def __init__(self, schema: pa.Schema, carried: pa.Schema, *, everything: bool = False) -> None:
        if everything:
            refuse_new_columns([field for field in schema if field.name not in ADDED_COLUMNS], carried)
        self._types = carried.types
        self._in_place = schema.names == carried.names and list(map(logical_type, schema.types)) == list(
            map(logical_type, self._types)
        )
        self._getters = [] if self._in_place else [self._getter(schema, field) for field in carried]

    @staticmethod
    def _getter(schema: pa.Schema, field: Field) -> Getter:
        if search_fields(schema, field.name) is None:
            return lambda batch: nulls_of(batch.num_rows, field.type)
        return typed_getter(schema, field.name, field.type)

    def columns(self, batch: pa.RecordBatch) -> pa.RecordBatch | list[Array]:
        """Raises for values that do not fit, so call it before any state changes."""
        return batch if self._in_place else [get(batch) for get in self._getters]


def take_carried(columns: pa.RecordBatch | list[Array], positions: Int64s, carried: pa.Schema) -> list[Array]:
    """`positions` rise."""
    arrays, count = columns if isinstance(columns, list) else columns.columns, len(positions)
    if count and arrays and positions[-1] - positions[0] == count - 1 and 2 * count > len(arrays[0]):
        # A slice needs no copy, but keeps its whole batch in memory.
        arrays = [array.slice(int(positions[0]), count) for array in arrays]
    else:
        arrays = [gather(array, positions) or take(array, int64_array(positions)) for array in arrays]
    return [_encoded_as(array, type) for array, type in zip(arrays, carried.types, strict=True)]


def _encoded_as(array: Array, type: pa.DataType) -> Array:
    if array.type == type:
        return array
    array = plain(array).cast(logical_type(type))
    if pa.types.is_run_end_encoded(type):
        return pa.RunEndEncodedArray.from_arrays(pa.array(range(1, len(array) + 1), type.run_end_type), array)
    return array.dictionary_encode().cast(type) if pa.types.is_dictionary(type) else array
