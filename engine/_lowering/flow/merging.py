"""Fits the steps of several inputs, `join` and `union`, to their rows."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import int64_array, nulls_of
from engine._arrow.columns import search_fields
from engine._arrow.layouts import laid_out, plain_type
from engine._arrow.rows import join_batches, take_rows
from engine._arrow.types import INT64, Array
from engine._errors import InputError
from engine._graph.row_type import RowType
from engine._join.plan import JoinPlan
from engine._join.sides import JoinSide, own_names
from engine._lowering.flow.demands import ORDER
from engine._lowering.flow.site import Site, narrowed
from engine._lowering.flow.wiring import AtLog, Stream
from engine._operators.entries import PreparedEntry
from engine._operators.exits import JoinExit
from engine._operators.join_node import JoinNode
from engine._operators.row_steps import Computing, RowStepsNode
from engine._operators.side_rows import SideRows
from engine._operators.union import UnionNode
from engine._sources.schemas import cast_column, conform, widen
from engine._spec import flow_steps as steps
from engine._spec.combinations import BOUNDS
from engine._spec.joins import LEFT, RIGHT, SIDES, JoinOptions, Side, job_of
from engine._spec.options import STAGE_TIME
from engine._spec.windows import Window
from engine._times.spelling import ColumnType

MOST_ORDER_COLUMNS = 256


def _check_zones(streams: Sequence[Stream]) -> None:
    if len({stream.rows.time_type.tz is None for stream in streams}) > 1:
        raise InputError(
            "The times of one input are instants, and those of another have no zone, so they cannot be compared. "
            "Set time_zone on the log that has none, to the zone in which its times were written."
        )


def join(step: steps.JoinStep, streams: Sequence[Stream], site: Site, are_judged: Sequence[bool]) -> Stream:
    _check_zones(streams)
    keys, wanted = (step.key, step.right_key), site.after["wanted"]
    streams = [site.with_fields(each, key) for each, key in zip(_with_tested(step, streams, site), keys, strict=True)]
    left, right = (stream.rows for stream in streams)
    shows_right, may_lack_left = step.how not in ("semi", "anti"), step.how in ("right", "full")
    if shows_right:
        _check_names(step, left, right)
    # A join carries the hidden columns as it does any others. The rows of a log are in order by their numbers alone.
    orders = [left.order.names, [STAGE_TIME, *right.order.names] if are_judged[RIGHT] else right.order.names]
    orders = [own if ORDER in wanted and (side == LEFT or shows_right) else [] for side, own in enumerate(orders)]
    timed = [] if STAGE_TIME not in wanted else [LEFT, RIGHT] if may_lack_left else [LEFT]
    kept = [left.columns.names, right.columns.names if shows_right else []]
    for side in (LEFT, RIGHT):
        kept[side] = [*kept[side], *([STAGE_TIME] if side in timed else []), *orders[side]]
    options = [Side(time=STAGE_TIME, key=key, keep=own) for key, own in zip(keys, kept, strict=True)]
    whole = JoinOptions(options[LEFT], options[RIGHT], step.match, step.how, step.condition)
    plans = [
        site.plan(job_of(own).replace(keep=True), stream.rows) for own, stream in zip(options, streams, strict=True)
    ]
    # Only a join of two logs runs before both have shown their types.
    are_typed = [not isinstance(each.origin, AtLog) or each.origin.is_settled for each in streams]
    sides = [JoinSide(whole, side, plans[side], are_typed[side], step.suffix) for side in (LEFT, RIGHT)]
    plan = JoinPlan(whole, sides, suffix=step.suffix, feeds_state=STAGE_TIME in wanted, step_name=site.name)
    entries = [
        PreparedEntry(site.name, streams[side].rows, plans[side], SideRows(plan, side)) for side in (LEFT, RIGHT)
    ]
    sources = [site.wiring.keyed(stream, entry) for stream, entry in zip(streams, entries, strict=True)]
    node = JoinNode(sources[LEFT], sources[RIGHT], plan, f"{site.text} ")

    own_names_of: list[dict[str, str]] = [{}, {}]
    for name, origin in plan.columns.items():
        if origin.kind != "bound":
            own_names_of[origin.side][name] = sides[origin.side].projection.schema.names[origin.position]
    names_of = [{own: name for name, own in each.items()} for each in own_names_of]
    hidden = {
        names_of[side].get(own) for side, each in enumerate((left, right)) for own in (STAGE_TIME, *each.order.names)
    }
    visible = pa.schema([(each.name, plain_type(each.type)) for each in plan.schema if each.name not in hidden])
    rows = site.wiring.in_flow_ticks(_side_by_side(left, right, visible, own_names_of))
    if not timed:
        return site.narrowed(Stream(rows, node))
    ordered = [names_of[side][own] for side in (LEFT, RIGHT) for own in orders[side]]
    if len(ordered) > MOST_ORDER_COLUMNS:
        raise InputError("Its rows come from too many joins to be put in order. Split the flow into two.")
    order, alone = {site.hidden(at): name for at, name in enumerate(ordered)}, site.hidden("alone")
    fields = [(alone, INT64)] if may_lack_left else []
    fields += [(name, plain_type(plan.schema.field(own).type)) for name, own in order.items()]
    output = narrowed(replace(rows, has_time=True, order=pa.schema(fields)), site.after)
    copied, times = {name: name for name in visible.names} | order, [names_of[side][STAGE_TIME] for side in timed]
    return Stream(output, JoinExit(node, output, plan.timing, copied, times, alone))


def _with_tested(step: steps.JoinStep, streams: Sequence[Stream], site: Site) -> list[Stream]:
    """Give a side that has shown no types the condition's columns that the other side lacks."""
    tested, found = (step.condition and step.condition.columns) or (), list(streams)
    for side in (LEFT, RIGHT):

        def is_on(at: int, name: str) -> bool:
            return any(search_fields(found[at].rows.columns, own) for own in own_names(name, at, step.suffix))

        absent = [name for name in tested if not is_on(1 - side, name) and not name.startswith(f"{SIDES[1 - side]}.")]
        found[side] = site.with_nulls(found[side], {own_names(name, side, step.suffix)[-1] for name in absent})
    return found


def _check_names(step: steps.JoinStep, left: RowType, right: RowType) -> None:
    bounds = BOUNDS if isinstance(step.match, Window) else ()
    if name := next((name for name in bounds if name in left.columns.names), None):
        raise InputError(f"The join adds {name}, which its left rows have too. Leave that one out with select.")
    taken, own = {*left.columns.names, *bounds}, [name for name in right.columns.names if name not in step.right_key]
    if name := next((name for name in own if name in taken and name + step.suffix in taken.union(own)), None):
        raise InputError(
            f"Both sides have a column {name!r}, and {name + step.suffix!r} is taken too. "
            "Give another suffix, or leave one out with select."
        )


def _side_by_side(left: RowType, right: RowType, columns: pa.Schema, copied: Sequence[Mapping[str, str]]) -> RowType:
    sides = [rows.without_hidden().derived(columns, own) for rows, own in zip((left, right), copied, strict=True)]

    @cache
    def sample() -> pa.RecordBatch | None:
        samples = [rows for side in sides if (rows := side.sample()) is not None and len(rows)]
        if len(samples) < 2:
            return samples[0] if samples else None
        picks = np.arange(max(map(len, samples)))
        both = [take_rows(rows, int64_array(picks % len(rows))) for rows in samples]
        return pa.record_batch({name: both[name in copied[RIGHT]][name] for name in columns.names})

    return replace(
        sides[LEFT],
        types={**sides[LEFT].types, **sides[RIGHT].types},
        guessed=sides[LEFT].guessed | sides[RIGHT].guessed,
        is_open=left.is_open or right.is_open,
        sample=sample,
    )


def union(step: steps.Union, streams: Sequence[Stream], site: Site) -> Stream:
    _check_zones(streams)
    inputs = [stream.rows for stream in streams]
    # The inputs share those columns of their own orders that have the same position and type.
    orders = [{site.hidden(f"{at} {each.type}"): each for at, each in enumerate(rows.order)} for rows in inputs]
    shared = sorted(
        {(at, name, each.type) for own in orders for at, (name, each) in enumerate(own.items())},
        key=lambda each: each[:2],
    )
    order = pa.schema([(site.hidden("input"), INT64), *((name, type) for _, name, type in shared)])
    columns = _columns_of_all(inputs)

    @cache
    def sample() -> pa.RecordBatch | None:
        with suppress(InputError):  # The row at fault reports the error in its turn.
            samples = (rows for each in inputs if (rows := each.sample()) is not None)
            batches = [
                output.without_hidden().conformed(conform(rows, columns, {}, "the first rows")) for rows in samples
            ]
            return join_batches(batches) if batches else None
        return None

    guessed = frozenset[str]().union(*(each.guessed for each in inputs))
    is_open, types = any(each.is_open for each in inputs), _types_of_all(inputs, site)
    output = narrowed(RowType(columns, inputs[0].time_type, True, order, types, guessed, is_open, sample), site.after)
    sources = []
    for number, (stream, own) in enumerate(zip(streams, orders, strict=True)):
        copied = {name: name for name in (*stream.rows.columns.names, STAGE_TIME)} | {
            name: each.name for name, each in own.items()
        }
        widening = Computing(site.name, output, [partial(_widened, output.schema, copied, order.names[0], number)])
        sources.append(RowStepsNode(site.wiring.source(stream), [widening]))
    return Stream(output, UnionNode(*sources))


def _columns_of_all(inputs: Sequence[RowType]) -> pa.Schema:
    types: dict[str, pa.DataType] = {}
    for rows in inputs:
        for each in rows.columns:
            to_text = any(each.name in other.guessed for other in inputs)
            if (wider := widen(known := types.get(each.name, pa.null()), each.type, to_text=to_text)) is None:
                raise InputError(
                    f"The column {each.name!r} is {known} in one input and {each.type} in another, and neither type "
                    "holds the other. Convert one with columns, by int(), float(), str() or time()."
                )
            types[each.name] = wider
    return pa.schema(types)


def _types_of_all(inputs: Sequence[RowType], site: Site) -> dict[str, ColumnType]:
    types: dict[str, ColumnType] = {}
    for rows in inputs:
        for name, type in rows.types.items():
            known = types.setdefault(name, type)
            is_instant = name in rows.columns.names and getattr(rows.columns.field(name).type, "tz", None) is not None
            are_times = any(each.is_time or each.meaning in ("instant", "wall time") for each in (known, type))
            meanings = {known.meaning, type.meaning} - {None, "undecided"}
            differ = len(meanings) > 1 or (are_times and not is_instant and known.rules != type.rules)
            if differ and name in site.after["typed"] | site.after["ranked"]:
                raise InputError(
                    f"The column {name!r} is written in different ways in its inputs, and a later step computes with "
                    "it. Convert it in each input first, with columns and time(), int() or float()."
                )
            if known.meaning in (None, "undecided") and type.meaning is not None:
                types[name] = type
    return types


def _widened(
    schema: pa.Schema, copied: Mapping[str, str], input: str, number: int, rows: pa.RecordBatch
) -> Mapping[str, Array]:
    """Convert the rows of one input of a union. The hidden column `input` has that input's `number`."""
    made = {}
    for field in schema:
        if field.name not in copied:
            made[field.name] = (
                int64_array(np.full(len(rows), number)) if field.name == input else nulls_of(len(rows), field.type)
            )
            continue
        values = rows[copied[field.name]]
        try:
            # A large integer is rounded, as it is in a log whose files hold both integers and floats.
            may_round = pa.types.is_integer(values.type) and pa.types.is_floating(field.type)
            made[field.name] = laid_out(
                values.cast(field.type, safe=False) if may_round else cast_column(values, field.type), field.type
            )
        except pa.ArrowInvalid as error:
            raise InputError(f"A value of the column {field.name!r} does not fit in {field.type}: {error}.") from None
    return made
