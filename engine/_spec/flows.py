"""The methods by which a flow is built."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self, Unpack, get_args

from engine._errors import JobError, suggest
from engine._spec.aggregates import Aggregate
from engine._spec.attributes import set_attributes
from engine._spec.combinations import merged_names
from engine._spec.expressions import ExpressionLike, parse_expression
from engine._spec.flow_graph import FlowGraph, Placed
from engine._spec.flow_steps import (
    STEPS_BY_KIND,
    Columns,
    Dedupe,
    Explode,
    Function,
    JoinStep,
    Log,
    LogOptions,
    Lookups,
    RollingStep,
    Select,
    SequenceStep,
    Sort,
    Step,
    Union,
    Where,
    Windows,
    row_stage,
)
from engine._spec.grammar import column_name
from engine._spec.joins import How, JoinOptions, Side
from engine._spec.matches import Match
from engine._spec.option_values import EmitMode, choice, name_list, named, optional_span
from engine._spec.options import STAGE_TIME, Options
from engine._spec.quantities import DurationLike, show
from engine._spec.ranks import Ranking
from engine._spec.rolling import Rolling, key_columns
from engine._spec.sequences import EventSequence
from engine._spec.windows import Window


class FlowSteps:
    """The definition of a flow. Each method returns a new flow with one more step."""

    _graph: FlowGraph

    def __init__(self, *, name: str = "log", **options: Unpack[LogOptions]) -> None:
        set_attributes(self, _graph=FlowGraph((Placed(Log.parse(name, options)),)))

    @classmethod
    def _of(cls, graph: FlowGraph) -> Self:
        flow = cls.__new__(cls)
        set_attributes(flow, _graph=graph)
        return flow

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("A flow is immutable. Each of its methods returns a new one.")

    def __getstate__(self) -> dict[str, Any]:
        return {"steps": [(step.kind, inputs, step.saved()) for step, inputs in self._graph.placed]}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        placed = (Placed(STEPS_BY_KIND[kind].from_saved(**saved), inputs) for kind, inputs, saved in state["steps"])
        set_attributes(self, _graph=FlowGraph(tuple(placed)))

    def __eq__(self, other: object) -> bool:
        return self._graph == other._graph if isinstance(other, FlowSteps) else NotImplemented

    def __hash__(self) -> int:
        return hash(tuple((step.kind, inputs) for step, inputs in self._graph.placed))

    def __repr__(self) -> str:
        return self._graph.drawing()

    @property
    def logs(self) -> tuple[str, ...]:
        """The names of the flow's logs."""
        return tuple(log.name for log in self._graph.logs.values())

    def with_log(self, name: str, /, **options: Unpack[LogOptions]) -> Self:
        """Return a copy in which these options of one log are changed, as in `with_log("orders", max_hold="1h")`."""
        at = next((at for at, log in self._graph.logs.items() if log.name == name), None)
        if at is None:
            raise JobError(f"The flow has no log called {show(name)}. {suggest(str(name), self.logs)}")
        changed = self._graph.with_step(at, Log.parse(name, self._graph.logs[at].options | dict(options)))
        return self._of(changed.checked_again())

    def _then(self, kind: str, make: Callable[[], Step], others: Sequence[object] = ()) -> Self:
        graphs = [each._graph for each in others if isinstance(each, FlowSteps)]
        with _naming(kind):
            if len(graphs) < len(others):
                raise JobError("It takes other flows, each of which begins as Flow(name=..., time=...).")
            step = make()
        return self._of(self._graph.then(step, graphs))

    def where(self, condition: ExpressionLike) -> Self:
        """Keep the rows for which an expression is true.

        Unlike the log's own `where`, a row that this drops still moves the watermark.
        """
        return self._then("where", lambda: Where(parse_expression(condition)))

    def columns(self, columns: Mapping[str, ExpressionLike | Function]) -> Self:
        """Add or replace columns, as in `columns({"net": "price - tax"})`.

        A value is an expression, or a function from a `pyarrow.RecordBatch` to an array, a series or a list with a
        value for each row. Any thread may call a function, and it must give the same value whenever it sees a row
        again. To learn its type, Floodmark calls it on no rows and, unless that gives an Arrow array, on a few rows in
        which some values are made up.

        A function that raises, or gives the wrong length or type, is an `InputError`. A stream is then as it was before
        the call, and `write` goes on from its checkpoint. To make that so for a function that follows a step with
        state, a stream keeps a second copy of its state in memory.
        """
        example = "{'net': 'price - tax'}"
        return self._then(
            "columns", lambda: Columns(tuple(named(columns, "columns", Columns.parse_value, example).items()))
        )

    def select(self, *names: str) -> Self:
        """Keep only these columns, in this order. A row keeps its event time even if that column is not among them."""

        def make() -> Select:
            listed = name_list(names[0] if len(names) == 1 else names, "names")
            if not listed or len(set(listed)) < len(listed):
                raise JobError(f"Name at least one column, and each only once, not {show(list(listed))}.")
            return Select(listed)

        return self._then("select", make)

    def explode(self, column: str) -> Self:
        """Give a row for each item of a list or of a JSON array, with the item in the list's place.

        An empty or null list gives no row. An item of JSON is text, and `items.price` reads its field.
        """
        return self._then("explode", lambda: Explode(column_name(column, "column")))

    def lookup(self, tables: Mapping[str, object]) -> Self:
        """Add the columns of the row that a column's value finds in a table, as in `lookup({"shop": "shops.csv"})`.

        Each is named after that column, as `shop.region`. A table is a source or a `Lookup`, as in a job.
        """
        return self._then("lookup", lambda: Lookups(row_stage(lookup=tables)))

    def dedupe(self, on: str | Sequence[str], *, within: DurationLike | None = None) -> Self:
        """Drop a row if an earlier one with the same values is remembered.

        Args:
            on: The columns that identify a row. A row with a null among them is never a duplicate.
            within: How long a row is remembered. By default that is the length of the windows that follow.
        """

        def make() -> Dedupe:
            if not (columns := tuple(dict.fromkeys(name_list(on, "on")))):
                raise JobError("Name the columns that identify a row, as in dedupe('id', within='1h').")
            return Dedupe(columns, optional_span(within, "within", zero=True))

        return self._then("dedupe", make)

    def sort(self) -> Self:
        """Give the rows in order of event time, and then of arrival, as the watermark passes them."""
        return self._then("sort", Sort)

    def rolling(
        self,
        *,
        key: str | Sequence[str] | None = None,
        columns: Mapping[str, object],
        forget_after: DurationLike | None = None,
    ) -> Self:
        """Add columns to each row, with values computed over the earlier rows of its key.

        A column may call any built-in aggregate, with `where=` if you like. The call's frame says which rows it takes.
        For a row at the time t:

        - `over=1h` takes the key's rows in `(t - 1h, t]`. Rows of one time have the same frame.
        - `over=1h, closed=both` takes those in `[t - 1h, t]`, which is SQL's `RANGE`.
        - `over=1h, closed=left` takes those in `[t - 1h, t)`. Nothing comes from the row's own instant, as a training
          set needs.
        - `rows=10` takes this row and the nine before it, by time and then by arrival. With `closed=left`, it takes the
          ten before it.
        - With no frame, a call takes all of the key's rows so far. `closed=left` leaves this one out.

        `lag(c, n=1)` is the value n rows before, or null. A row costs amortised constant time whatever its frame holds,
        except that the cost of a quantile grows with the logarithm of the frame's size, and that of a list with the
        size itself. Floats are never subtracted, so no rounding error builds up.

        Args:
            key: The columns that tell keys apart. By default all rows have one key.
            columns: A dict from names to expressions over the row's own columns and calls, such as `"sum(amount,
                over=1h)"`, `"mean(amount, rows=10, closed=left)"` or `"ts - lag(ts)"`.
            forget_after: A key that has had no row for longer than this starts afresh, which frees its state. By
                default no key is forgotten, but frames of time free their rows all the same.
        """
        return self._then("rolling", lambda: RollingStep(Rolling(key=key, columns=columns, forget_after=forget_after)))

    def sequence(
        self,
        *,
        key: str | Sequence[str] | None = None,
        steps: Mapping[str, ExpressionLike],
        within: DurationLike | None = None,
        overlap: bool = True,
        unless: ExpressionLike | None = None,
    ) -> Self:
        """Give a row for each attempt of a key at a series of events, such as a funnel.

        Each row that meets the first step starts an attempt. The attempt takes the key's next row that meets the second
        step, by time and then by arrival, and so on. Attempts share rows: a row moves each open attempt on by at most
        one step, and may then start another.

        The output has the key, `reached` (the number of steps met), `_ended`, and each step's columns as `view.ts` or
        `cart.item`, which are null for the steps not reached. `_ended` is `complete`, `timeout`, `unless` or, if no row
        of the log is past the deadline, `end_of_input`.

        Args:
            key: The columns that tell keys apart. By default all rows have one key.
            steps: A dict from each step's name to its condition, in order.
            within: An attempt takes rows up to and including this long after its first. By default it has no deadline.
            overlap: With False, no attempt starts while the key has one open. The default is True.
            unless: A later row that meets this condition ends its key's open attempts. It is tested before the steps.
        """
        options: dict[str, Any] = {"key": key, "steps": steps, "within": within, "overlap": overlap, "unless": unless}
        return self._then("sequence", lambda: SequenceStep(EventSequence(**options)))

    def window(
        self,
        window: Window | str,
        *,
        key: str | Sequence[str] | None = None,
        aggregates: Mapping[str, Aggregate | str] | None = None,
        allowed_lateness: DurationLike | None = 0,
        emit: EmitMode = "final",
        early: DurationLike | None = None,
        fill: DurationLike | None = None,
        having: ExpressionLike | None = None,
        rank: Ranking | str | None = None,
    ) -> Self:
        """Give a row for each key and window, whose time is one tick before the window's end.

        The arguments are those of `Job`.
        """
        options: dict[str, Any] = {"window": window, "key": key, "aggregates": aggregates, "emit": emit}
        options |= {"allowed_lateness": allowed_lateness, "early": early, "fill": fill, "having": having, "rank": rank}
        with _naming("window"):
            stage = Options(time=STAGE_TIME, **options)
            graph, stage = _with_earlier_windows(self._graph, stage)
        return self._of(graph.then(Windows(stage)))

    def join(
        self,
        other: "FlowSteps",
        *,
        match: Match | str,
        key: str | Sequence[str] | None = None,
        right_key: str | Sequence[str] | None = None,
        how: How = "inner",
        condition: ExpressionLike | None = None,
        suffix: str = "_right",
    ) -> Self:
        """Pair these rows, the left ones, with those of another flow. A pair has the time of its left row.

        Args:
            other: The flow of the right rows. It may share steps with this one, or be this one.
            match: Which times go together, such as `"interval(0s, 15m)"`, `"asof()"` or `"tumbling(1m)"`.
            key: The columns that must be equal. By default there are none.
            right_key: Those columns in the right rows, if they have other names there.
            how: `"inner"`, `"left"`, `"right"`, `"full"`, `"semi"` or `"anti"`.
            condition: An expression that a pair must also meet.
            suffix: It is added to the name of each right column that the left rows have too.
        """

        def make() -> JoinStep:
            keys = key_columns(key), key_columns(key if right_key is None else right_key)
            left, right = (Side(time=STAGE_TIME, key=each) for each in keys)
            join = JoinOptions(left, right, match, choice(how, "how", get_args(How)), condition)  # type: ignore[arg-type]
            if not isinstance(suffix, str) or not suffix:
                raise JobError(f"suffix cannot be {show(suffix)}. Give text, such as '_right'.")
            return JoinStep(keys[0], keys[1], join.match, join.how, join.condition, suffix)

        return self._then("join", make, [other])

    def union(self, *others: "FlowSteps") -> Self:
        """Give the rows of this flow and of the others, matched by column name.

        A column that one of them lacks is null in its rows, and a column with two types gets the wider.
        """
        if not others:
            raise JobError("union needs at least one other flow.")
        return self._then("union", Union, others)


def graph_of(flow: FlowSteps) -> FlowGraph:
    return flow._graph


@contextmanager
def _naming(kind: str) -> Iterator[None]:
    try:
        yield
    except JobError as error:
        if str(error).startswith((f"In {kind}", kind)):
            raise
        raise JobError(f"In {kind}: {error}") from None


def _with_earlier_windows(graph: FlowGraph, stage: Options) -> tuple[FlowGraph, Options]:
    """Make a window a stage of `then` of the one before, if it merges that one's states or shows when it fired.

    Return the flow that the window step is to follow, and its options.
    """
    merged = merged_names(stage.aggregates)
    at, between = len(graph) - 1, dict[str, Any]()
    if isinstance(step := graph[at], Where):
        at, between["where"] = graph.inputs(at)[0], step.condition
    if isinstance(step := graph[at], Columns) and not step.functions:
        at, between["columns"] = graph.inputs(at)[0], step.expressions
    if isinstance(step := graph[at], Lookups):
        at, between["lookup"] = graph.inputs(at)[0], step.stage.lookup
    earlier = graph[at]
    if isinstance(earlier, Windows) and stage.early is None and (merged or (stage.emit != "final" and not between)):
        stages: Any = [*earlier.stages[1:], stage.replace(allowed_lateness=0, **between)]
        return graph.up_to(graph.inputs(at)[0]), earlier.stage.replace(then=stages)
    if merged:
        raise JobError(
            f"merge({merged[0]}) takes up an aggregate of the window before. Only one lookup, one columns without "
            "functions and one where, in that order, can stand between the two, and this one cannot have early."
        )
    return graph, stage
