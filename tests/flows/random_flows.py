"""Random flows over random logs."""

import random
from dataclasses import dataclass

import pyarrow as pa

from engine import Flow, JobError
from engine._spec.flows import graph_of
from tests.compare import rows_of
from tests.flows.model_flow import FlowModel

REGIONS = pa.table({"k": ["a", "c"], "region": [1, 2]})
MOST_ROWS = 1500


@dataclass(frozen=True)
class Made:
    """A flow, with the kind of each of its columns: "key", "number", "list" or "other"."""

    flow: Flow
    columns: dict

    def names(self, *kinds):
        return [name for name, kind in self.columns.items() if kind in kinds and name.isidentifier()]


@dataclass
class FlowCase:
    flow: Flow
    logs: dict
    columns: dict
    """The names of the columns after each flow that the last one is made from."""

    def __repr__(self):
        return f"{self.flow}\n{ {name: log.to_pydict() for name, log in self.logs.items()} }"

    def answer(self):
        graph = graph_of(self.flow)
        tick = 10**6 if any(log["ts"].type.unit == "ms" for log in self.logs.values()) else 10**9

        def columns(at):
            return next(names for flow, names in self.columns if _is_same(graph_of(flow), graph.up_to(at)))

        return FlowModel(self.flow, {name: rows_of(log) for name, log in self.logs.items()}, columns, tick).answer()


def _is_same(one, other, at=-1, other_at=-1):
    inputs = one.inputs(at), other.inputs(other_at)
    return (
        one[at] == other[other_at]
        and len(inputs[0]) == len(inputs[1])
        and all(_is_same(one, other, *pair) for pair in zip(*inputs, strict=True))
    )


def make_log(rng):
    count, disorder, now, times = rng.choice([0, 3, 15, 40, 40]), rng.choice([0.01, 2, 6]), rng.choice([-20, 0]), []
    for _ in range(count):
        now += rng.choice([0, 0, 1, 1, 2]) if rng.random() < 0.96 else 20
        times.append(now - int(rng.expovariate(1 / disorder)))

    def column(values, type):
        return pa.array([rng.choice(values) for _ in range(count)], type)

    return pa.table(
        {
            "ts": pa.array(times, pa.timestamp("s")).cast(pa.timestamp(rng.choice(["s", "s", "ms"]))),
            "k": column([*"aabbc", None], rng.choice([pa.string(), pa.dictionary(pa.int32(), pa.string())])),
            "id": column([*range(8), None], pa.int64()),
            "v": column([*range(5), None], rng.choice([pa.int64(), pa.int32()])),
            "items": column([None, [], [1], [2, 3], [1, None, 1]], pa.list_(pa.int64())),
        }
    )


class Maker:
    def __init__(self, rng):
        self.rng, self.count = rng, 0

    def pick(self, *choices):
        return self.rng.choice(choices)

    def seconds(self, low, high):
        return f"{self.rng.randint(low, high)}s"

    def new_name(self):
        self.count += 1
        return f"c{self.count}"

    def key(self, made):
        return self.pick([], *([name] for name in made.names("key") * 3), made.names("key", "number")[:2])

    def number(self, made):
        return self.rng.choice(made.names("number"))

    def log(self, name):
        watermark = self.pick(
            f"bounded({self.seconds(0, 9)})", f"bounded({self.seconds(0, 3)})", "monotonic()", "never()"
        )
        flow = Flow(name=name, time="ts", watermark=watermark, where=self.pick(None, None, None, "id < 7"))
        return Made(flow, {"ts": "other", "k": "key", "id": "number", "v": "number", "items": "list"})

    def where(self, made, _):
        return Made(made.flow.where(f"{self.number(made)} {self.pick('> 1', '< 4', '> 0')}"), made.columns)

    def columns(self, made, _):
        name = self.pick(self.new_name(), self.number(made))
        return Made(made.flow.columns({name: f"{self.number(made)} + 1"}), made.columns | {name: "number"})

    def select(self, made, _):
        names = {self.number(made), *self.rng.sample(list(made.columns), len(made.columns) // 2)}
        kept = {name: made.columns[name] for name in sorted(names)}
        return Made(made.flow.select(*kept), kept)

    def explode(self, made, _):
        name = self.rng.choice(made.names("list"))
        return Made(made.flow.explode(name), made.columns | {name: "number"})

    def lookup(self, made, _):
        made.names("key").index("k")
        return Made(made.flow.lookup({"k": REGIONS}), made.columns | {"k.region": "other"})

    def dedupe(self, made, _):
        on = [*self.key(made), self.number(made)]
        return Made(made.flow.dedupe(on, within=self.seconds(0, 12)), made.columns)

    def sort(self, made, _):
        return Made(made.flow.sort(), made.columns)

    def rolling(self, made, _):
        value, frame = self.number(made), self.pick(f", over={self.seconds(1, 6)}", ", rows=3", ", closed=left", "")
        columns = {self.new_name(): self.pick(f"sum({value}{frame})", f"last({value}{frame})", f"lag({value})")}
        flow = made.flow.rolling(key=self.key(made), columns=columns, forget_after=self.pick(None, "5s"))
        return Made(flow, made.columns | dict.fromkeys(columns, "number"))

    def sequence(self, made, _):
        value, key, (one, two) = self.number(made), self.key(made), (self.new_name(), self.new_name())
        options = {"within": self.pick("3s", "8s", None), "overlap": self.pick(True, False)}
        flow = made.flow.sequence(key=key, steps={one: f"{value} < 3", two: f"{value} > 1"}, **options)
        own = {name: kind for name, kind in made.columns.items() if name not in key}
        name = self.rng.choice([each for each in made.names("number") if each in own])
        # The model's expressions cannot read a name with a dot.
        kept = {each: made.columns[each] for each in key} | {
            "reached": "number",
            "_ended": "other",
            f"{two}.{name}": "other",
        }
        return Made(flow.select(*kept), kept)

    def window(self, made, _):
        size, step, key, value = self.rng.randint(1, 8), self.rng.randint(1, 4), self.key(made), self.number(made)
        window = self.pick(
            f"tumbling({size}s)", f"sliding({size}s, {step}s)", f"session({step}s)", f"cumulative({2 * step}s, {step}s)"
        )
        aggregates = {
            self.new_name(): "count()",
            self.new_name(): self.pick(f"sum({value})", f"first({value})", f"last({value})"),
        }
        options = self.pick(
            {}, {}, {"allowed_lateness": self.seconds(1, 4)}, {"having": f"{next(iter(aggregates))} < 3"}
        )
        if "session" not in window and key and self.rng.random() < 0.15:
            options["rank"] = f"top(1, by={next(iter(aggregates))})"
        columns = {name: made.columns[name] for name in key} | {"window_start": "other", "window_end": "other"}
        columns |= dict.fromkeys([*aggregates, *(["_rank"] if "rank" in options else [])], "number")
        return Made(made.flow.window(window, key=key, aggregates=aggregates, **options), columns)

    def join(self, made, other):
        low, direction = self.rng.randint(-4, 3), self.pick("backward", "forward", "nearest")
        asof = f"asof(within={self.seconds(0, 6)}, direction={direction}, strict={self.pick('false', 'true')})"
        match = self.pick(f"interval({low}s, {low + self.rng.randint(0, 4)}s)", asof, "asof()", "tumbling(3s)")
        how = self.pick("inner", "left", "semi", "anti", *(() if "asof" in match else ("right", "full")))
        kind, suffix, bounds = self.pick("key", "number"), f"_{self.new_name()}", {}
        key, right_key = (self.rng.choice(each.names(kind)) for each in (made, other))
        if "tumbling" in match:
            bounds = {"window_start": "other", "window_end": "other"}
            if "window_start" in made.columns or "window_end" in made.columns:
                raise IndexError
        shared = [
            name for name in made.names("number") if name in other.names("number") and name not in (key, right_key)
        ]
        condition = (
            f"{shared[0]} <= {shared[0]}{suffix}" if shared and "asof" not in match and self.pick(0, 1) else None
        )
        options = {"key": key, "right_key": right_key, "match": match, "how": how, "condition": condition}
        columns = {key: kind} | made.columns
        if how not in ("semi", "anti"):
            taken = columns | bounds
            columns |= {
                name + suffix * (name in taken): each for name, each in other.columns.items() if name != right_key
            }
        return Made(made.flow.join(other.flow, suffix=suffix, **options), columns | bounds)

    def union(self, made, other):
        if any(made.columns.get(name, kind) != kind for name, kind in other.columns.items()):
            raise IndexError
        return Made(made.flow.union(other.flow), made.columns | other.columns)


KINDS = ["where", "columns", "select", "explode", "lookup", "sort", "rolling", "sequence"]
KINDS += ["dedupe", "window", "join", "union"] * 2


def make_case(seed):
    rng = random.Random(seed)
    maker = Maker(rng)
    flows = [maker.log(name) for name in "abc"[: rng.choice([1, 1, 2, 2, 3])]]
    wanted = len(flows) + rng.choice([1, 2, 2, 3, 4, 6])
    while len(flows) < wanted:
        try:
            made = flows[-1] if rng.random() < 0.8 else rng.choice(flows)
            flows.append(getattr(maker, rng.choice(KINDS))(made, rng.choice(flows)))
        except (IndexError, ValueError):  # These rows have no column of the kind that the step needs.
            continue
        except JobError as error:
            assert "cannot be" in str(error) or "two columns" in str(error), error
    flow = flows[-1].flow
    return FlowCase(
        flow, {name: make_log(rng) for name in flow.logs}, [(each.flow, list(each.columns)) for each in flows]
    )
