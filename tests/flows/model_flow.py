"""The slow model of whole flows. Each log goes through its first steps a row at a time, and the rest is done in batch.

A row is a dict. `_time` is its event time in nanoseconds, and `_tie` orders the rows of one time.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import product

from engine._spec import flow_steps as steps
from engine._spec.flows import graph_of
from engine._spec.matches import Asof, Interval
from engine._spec.windows import Session
from tests.flows.model_rolling import rolling
from tests.flows.model_sequence import sequence
from tests.model import BELOW, Model, windows_of
from tests.model_values import evaluate, label, sort_key

FATES = ["filtered", "duplicates", "unassigned", "accepted", "partly_late", "late"]
"""Of the fates that a row meets in several branches, the last in this list counts."""


@dataclass
class Answer:
    rows: list
    counts: dict = field(default_factory=lambda: defaultdict(Counter))
    late: dict = field(default_factory=lambda: defaultdict(list))


def visible(row):
    return {name: value for name, value in row.items() if name not in ("_time", "_tie")}


def in_order(rows):
    return sorted(rows, key=lambda row: (row["_time"], row["_tie"]))


class FlowModel:
    def __init__(self, flow, logs, columns, tick):
        """`logs` has the rows of each log, and `columns` its columns. `tick` is the finest of theirs."""
        self.flow, self.logs, self.columns, self.tick = graph_of(flow), logs, columns, tick
        self.taken = defaultdict(list)
        """The rows that each port of a step has taken as they came, and under None, those of the result."""
        self.windows = {
            at: Model(step.stage.replace(time="_time", watermark="never()"))
            for at, (step, inputs) in enumerate(self.flow.placed)
            if isinstance(step, steps.Windows) and not self.flow.is_judged[inputs[0]]
        }
        self.remembered, self.latest = defaultdict(dict), {}

    def answer(self):
        answer = Answer([])
        for at, log in self.flow.logs.items():
            self.read(at, log, answer)
        results = {}
        for at in range(len(self.flow)):
            if self.flow.is_judged[at]:
                inputs = [results.get(each, self.taken[at, port]) for port, each in enumerate(self.flow.inputs(at))]
                results[at] = self.in_batch(at, inputs)
        answer.rows = [visible(row) for row in results.get(len(self.flow) - 1, self.taken[None])]
        return answer

    # A row at a time, up to the steps that judge

    def read(self, at, log, answer):
        time, counts = Model(log.job), answer.counts[log.name]
        own = [model for window, model in self.windows.items() if at in self.flow.upstream(window)]

        def meet(row, position):
            for model in own:
                model.advance(watermark=time.watermark)
            fate = self.after(at, row | {"_tie": (position,)}, time.watermark)
            counts.update({"duplicates": ["filtered", fate], "partly_late": ["accepted", fate]}.get(fate, [fate]))
            if fate == "late":
                answer.late[log.name].append({"_row": position, "_watermark": time.watermark})

        time.deduplicate = meet
        time.push(self.logs[log.name])
        counts.update({name: time.counts[name] for name in ("rows", "filtered", "rejected")})
        self.latest[at] = max(time.highest_time, time.watermark)
        for model in own:
            model.advance(watermark=time.watermark)

    def after(self, at, row, watermark):
        if not self.flow.consumers[at]:
            self.taken[None].append(row)
            return "accepted"
        return max((self.into(*each, row, watermark) for each in self.flow.consumers[at]), key=FATES.index)

    def into(self, at, port, row, watermark):
        step = self.flow[at]
        if at in self.windows:
            before = Counter(self.windows[at].counts)
            self.windows[at].counts["rows"] += 1
            self.windows[at].join_windows(row, 0)
            return max(set(self.windows[at].counts - before) & set(FATES), key=FATES.index)
        if step.judges_rows:
            if row["_time"] < watermark:
                return "late"
            self.taken[at, port].append(row)
            return "accepted"
        if isinstance(step, steps.Dedupe):
            return self.dedupe(at, row, watermark)
        fates = [self.after(at, each, watermark) for each in self.without_state(step, row)]
        return max(fates, key=FATES.index, default="filtered")

    def dedupe(self, at, row, watermark):
        step, time, remembered = self.flow[at], row["_time"], self.remembered[at]
        identity = tuple(label(row[name]) for name in step.on)
        if None not in identity and watermark < remembered.get(identity, BELOW) + self.lateness(at) + step.within.nanos:
            remembered[identity] = max(remembered[identity], time)
            return "duplicates"
        is_late = self.is_late_after(at, time, watermark)
        is_last = not any(self.flow.next_with_state(at))
        fate = "late" if is_late and is_last else self.after(at, row, watermark)
        if not is_late and not (fate == "late" and self.may_be_late_for_sessions(at, time, watermark)):
            remembered[identity] = time
        return fate

    def judges(self, at):
        """Yield the steps that judge the rows of a dedupe. A dedupe that nothing follows is its own judge."""
        for each in list(self.flow.next_with_state(at)) or [None]:
            yield from [at] if each is None else self.judges(each) if self.flow[each].kind == "dedupe" else [each]

    def lateness(self, at):
        return max(self.windows[each].lateness if each in self.windows else 0 for each in self.judges(at))

    def is_late_after(self, at, time, watermark):
        def is_late(judge):
            if isinstance(step := self.flow[judge], steps.Dedupe):
                return time + step.within.nanos <= watermark
            if judge not in self.windows:
                return time < watermark
            if isinstance(step.stage.window, Session):
                return False
            end = max((end for _, end in windows_of(step.stage.window, time, "UTC")), default=time + 1)
            return end + self.windows[judge].lateness <= watermark

        return any(map(is_late, self.judges(at)))

    def may_be_late_for_sessions(self, at, time, watermark):
        models = [self.windows[each] for each in self.judges(at) if each in self.windows]
        sessions = [each for each in models if isinstance(each.job.window, Session)]
        return any(time + each.job.window.gap.nanos + each.lateness <= watermark for each in sessions)

    def without_state(self, step, row):
        match step:
            case steps.Where():
                return [row] if evaluate(step.condition, row) is True else []
            case steps.Columns():
                return [row | {name: evaluate(each, row) for name, each in step.columns}]
            case steps.Select():
                return [{name: row[name] for name in (*step.names, "_time", "_tie")}]
            case steps.Explode():
                items = enumerate(row[step.column] or ())
                return [row | {step.column: item, "_tie": (*row["_tie"], at)} for at, item in items]
            case steps.Lookups():
                ((name, table),) = step.stage.lookup.items()
                found = {entry[name]: entry for entry in table.source.to_pylist()}.get(row[name], {})
                return [row | {f"{name}.{own}": found.get(own) for own in table.source.column_names if own != name}]

    # In batch, where no row is late

    def in_batch(self, at, inputs):
        step, rows = self.flow[at], in_order(inputs[0])
        match step:
            case steps.Sort():
                return rows
            case steps.RollingStep():
                return rolling(step.spec, rows)
            case steps.SequenceStep():
                return sequence(
                    step.spec, rows, max(self.latest[each] for each in self.flow.upstream(at) if each in self.latest)
                )
            case steps.Dedupe():
                return deduped(step, rows)
            case steps.Windows():
                return self.window_rows(at, rows)
            case steps.JoinStep():
                return self.joined(at, *inputs)
            case steps.Union():
                names = self.columns(at)
                return [
                    {name: row.get(name) for name in names} | {"_time": row["_time"], "_tie": (port, row["_tie"])}
                    for port, own in enumerate(inputs)
                    for row in own
                ]
        return [made for row in inputs[0] for made in self.without_state(step, row)]

    def window_rows(self, at, rows):
        stage = self.flow[at].stage
        model = self.windows.get(at) or Model(stage.replace(time="_time", allowed_lateness=0))
        if at not in self.windows:
            model.push(rows)
        model.finish()
        return [
            visible_results(row)
            | {"_time": row["window_end"] - self.tick, "_tie": tuple(sort_key(row[name]) for name in stage.key)}
            for row in model.take().windows
        ]

    def joined(self, at, lefts, rights):
        step, (left_at, right_at) = self.flow[at], self.flow.inputs(at)
        # The rows of a log keep their order of arrival, and those of a step that has judged them are in order of time.
        right_tie = (
            (lambda row: (row["_time"], row["_tie"])) if self.flow.is_judged[right_at] else (lambda row: row["_tie"])
        )
        left_names = [name for name in self.columns(left_at) if name not in step.key]
        right_names = [name for name in self.columns(right_at) if name not in step.right_key]

        def row_of(left, right, bounds=()):
            row = {
                name: (left[name] if left else right[own]) for name, own in zip(step.key, step.right_key, strict=True)
            }
            row |= {name: left and left[name] for name in left_names}
            taken = {*row, *dict(bounds)}
            shown = right_names if step.how not in ("semi", "anti") else ()
            row |= {name + step.suffix * (name in taken): right and right[name] for name in shown}
            tie = (
                left is None,
                left["_tie"] if left else (),
                right is None,
                right_tie(right) if right and shown is right_names else (),
            )
            return row | dict(bounds) | {"_time": (left or right)["_time"], "_tie": tie}

        def meets(left, right):
            keys = [left[name] for name in step.key], [right[name] for name in step.right_key]
            pair = right | {f"{name}{step.suffix}": value for name, value in right.items()} | left
            return (
                None not in keys[0]
                and keys[0] == keys[1]
                and (step.condition is None or evaluate(step.condition, pair) is True)
            )

        results = []
        for bounds, own_lefts, own_rights in by_window(step.match, lefts, rights):
            pairs = [(left, right) for left, right in product(own_lefts, own_rights) if meets(left, right)]
            pairs = chosen(step.match, pairs, right_tie)
            lone_lefts = [left for left in own_lefts if not any(left is each for each, _ in pairs)]
            lone_rights = [right for right in own_rights if not any(right is each for _, each in pairs)]
            matched = [left for left in own_lefts if any(left is each for each, _ in pairs)]
            if step.how in ("semi", "anti"):
                pairs = [(left, None) for left in (matched if step.how == "semi" else lone_lefts)]
            pairs += [(left, None) for left in lone_lefts if step.how in ("left", "full")]
            pairs += [(None, right) for right in lone_rights if step.how in ("right", "full")]
            results += (row_of(left, right, bounds) for left, right in pairs)
        return results


def visible_results(row):
    return {name: value for name, value in row.items() if name == "_rank" or not name.startswith("_")}


def deduped(step, rows):
    kept, remembered = [], {}
    for row in rows:
        identity = tuple(label(row[name]) for name in step.on)
        if None in identity or row["_time"] >= remembered.get(identity, BELOW) + step.within.nanos:
            kept.append(row)
        remembered[identity] = row["_time"]
    return kept


def by_window(match, lefts, rights):
    """Yield the bounds and the rows of each window of a join. Other joins have one, with no bounds."""
    if isinstance(match, Interval | Asof):
        yield (), lefts, rights
        return
    windows = defaultdict(lambda: ([], []))
    for side, rows in enumerate((lefts, rights)):
        for row in rows:
            for window in windows_of(match, row["_time"], "UTC"):
                windows[window][side].append(row)
    for (start, end), sides in windows.items():
        yield (("window_start", start), ("window_end", end)), *sides


def chosen(match, pairs, right_tie):
    """Keep the pairs whose times match."""
    if isinstance(match, Interval):
        return [
            (left, right)
            for left, right in pairs
            if match.low.nanos <= right["_time"] - left["_time"] <= match.high.nanos
        ]
    if not isinstance(match, Asof):
        return pairs
    best = {}
    for left, right in sorted(pairs, key=lambda pair: (pair[1]["_time"], right_tie(pair[1]))):
        gap = right["_time"] - left["_time"]
        is_allowed = match.nearest or (gap >= 0 if match.forward else gap <= 0)
        if not is_allowed or (match.strict and not gap) or (match.within is not None and abs(gap) > match.within.nanos):
            continue
        # Of several right rows of one time, a search backward takes the last, and a search forward the first.
        known = best.get(id(left))
        looks_back = gap <= 0 and (match.nearest or not match.forward)
        if known is None or looks_back or abs(gap) < abs(known[1]["_time"] - left["_time"]):
            best[id(left)] = left, right
    return list(best.values())
