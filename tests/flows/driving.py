"""Drives the operator of one ordered step by itself, so that a test can choose every message, shard and restore."""

from dataclasses import dataclass
from unittest import mock

import numpy as np
import pyarrow as pa
from hypothesis import strategies as st

from engine import _core
from engine._graph import contract
from engine._graph.contract import Context, Message
from engine._graph.node import Read
from engine._graph.row_type import RowType
from engine._operators.key_by import CarriedRows
from engine._plan.plan import Plan
from engine._plan.timing import END, UNSET
from engine._plan.widening import widened_plan
from engine._run.steps import NO_STEPS, step_to
from engine._spec.options import STAGE_TIME

ORDER = "_row"
SECOND = 10**9


def row_type(columns, unit="s"):
    return RowType(pa.schema(columns), pa.timestamp(unit), order=pa.schema({ORDER: pa.int64()}))


def node_of(kind, step, rows, *more, earlier=None):
    """With an `earlier` node, the plans are widened from that one's."""
    plans = []

    def plan(options, rows):
        if earlier is None:
            plans.append(Plan(options, rows.schema, given=rows.types))
        else:
            plans.append(widened_plan(earlier.plans[len(plans)], rows.schema, None, given=rows.types))
        return plans[-1]

    node = kind(Read(0, CarriedRows(rows.schema, STAGE_TIME, step.key)), step, rows, plan, "step", *more)
    node.plans = plans
    return node


def batch_of(node, rows):
    """The rows are dicts of the model, with `_time` in nanoseconds."""
    schema = node.edge().schema
    tick = 10**9 // {"s": 1, "ms": 1000}[schema.field(STAGE_TIME).type.unit]
    return pa.RecordBatch.from_pylist([row | {STAGE_TIME: row["_time"] // tick} for row in rows], schema)


def model_rows(tables):
    """Results as the model gives them, in order of time and arrival."""
    rows = []
    for table in tables:
        table.validate(full=True)
        times = table[STAGE_TIME].cast(pa.timestamp("ns")).cast(pa.int64())
        rows += table.drop_columns(STAGE_TIME).append_column("_time", times).to_pylist()
    return in_order(rows)


def in_order(rows):
    return sorted(rows, key=lambda row: (row["_time"], row[ORDER]))


class Driver:
    """The shards of one node, with all that they have emitted."""

    def __init__(self, node, shards=1):
        self.node, self.watermark, self.given, self.tables = node, UNSET, UNSET, []
        self.shards = [node.operator(Context([(UNSET, UNSET)])) for _ in range(shards)]

    def push(self, batch, watermark=None, clock=UNSET):
        steps = NO_STEPS if watermark is None else step_to(watermark, clock)
        rows = None if batch is None else self.node.edge().restored(batch)
        routes = [None] * len(self.shards)
        if rows is not None and len(self.shards) > 1:
            routes = _core.route(rows.batch, len(self.shards))
        for operator, positions in zip(self.shards, routes, strict=True):
            messages = list(operator.process(0, Message(rows and rows.only(positions), steps)))
            assert [each.last for each in messages] == [False] * (len(messages) - 1) + [True]
            for table in (each.rows for each in messages if each.rows is not None):
                assert table.num_rows and table.schema == getattr(self.node, "output", self.node.edge()).schema
                assert table[STAGE_TIME].cast(pa.int64()).to_numpy().min() >= self.given
                self.tables.append(table)
        if watermark is not None:
            given = int(self.node.output_steps(steps, [(watermark, clock)], self.size.hold)[-1, 1])
            assert self.given <= given <= watermark
            self.watermark, self.given = watermark, given

    def finish(self, highest=UNSET):
        self.push(None, END, highest)
        assert self.given == END

    @property
    def size(self):
        return sum((each.size for each in self.shards[1:]), self.shards[0].size)

    def restore(self, shards, node=None, factor=1):
        """Go on from a dump, with so many shards, and with a node whose ticks are `factor` times finer."""
        state, hold = [each for shard in self.shards for each in shard.dump() if each[1].num_rows], self.size.hold
        if node is not None:
            state = [(table, node.converted(table, rows, self.node)) for table, rows in state]
            self.node = node
            self.watermark, self.given, hold = (
                each if each in (UNSET, END) else each * factor for each in (self.watermark, self.given, hold)
            )
        self.shards = [self.node.operator(Context([(self.watermark, UNSET)])) for _ in range(shards)]
        for table, rows in state:
            assert rows.schema == self.node.tables[table].schema
            for operator, positions in zip(
                self.shards, _core.route(self.node.keys_of(table, rows), shards), strict=True
            ):
                # A key's state may be cut anywhere.
                for part in np.array_split(positions, 2):
                    if len(part):
                        operator.load(table, rows.take(part))
        assert self.size.hold == hold == min([END, *(self.node.measure(*each).hold for each in state)])


@dataclass
class Delivery:
    """How rows reach a step."""

    seed: int
    disorder: int
    batch_rows: int
    restores: float
    output_bytes: int

    def run(self, node, rows, highest=None):
        """Return the step's results for the model's rows."""
        random, driver = np.random.default_rng(self.seed), Driver(node)
        arrivals = np.arange(len(rows)) + random.integers(0, self.disorder + 1, len(rows))
        waiting = [rows[at] for at in np.argsort(arrivals)]
        with mock.patch.object(contract, "OUTPUT_BYTES", self.output_bytes):
            while waiting:
                count = random.integers(1, self.batch_rows + 1)
                batch, waiting = batch_of(node, waiting[:count]), waiting[count:]
                lowest = min((row["_time"] // SECOND for row in waiting), default=None)
                driver.push(batch, lowest if random.random() < 0.8 else None)
                if random.random() < self.restores:
                    driver.restore(random.integers(1, 4))
            times = [row["_time"] for row in rows]
            driver.finish((max(times, default=0) if highest is None else highest) // SECOND)
        return model_rows(driver.tables)


deliveries = st.builds(
    Delivery,
    st.integers(0, 2**32),
    st.sampled_from([0, 5, 50]),
    st.sampled_from([3, 20, 1000]),
    st.sampled_from([0, 0.3]),
    st.sampled_from([300, 1 << 22]),
)


def random_times(random, count):
    """Nanoseconds that rise by whole seconds, with ties and a few long gaps."""
    gaps = random.choice([0, 1, 2, 30], count, p=random.dirichlet([3, 3, 1, 0.2]))
    return ((np.cumsum(gaps) + random.choice([-40, 1_700_000_000])) * SECOND).tolist()
