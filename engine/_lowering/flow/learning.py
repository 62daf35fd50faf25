"""Keeps what the steps of a flow have learned from its first rows, so that their types stay the same for the run."""

import base64
import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from engine._errors import InputError
from engine._graph.row_type import FromLog, RowType, StagePlanner
from engine._plan.conventions import Conventions, Learned
from engine._plan.plan import Plan
from engine._plan.widening import widened_plan
from engine._spec.options import STAGE_TIME, Options
from engine._times import TimeReader
from engine._times.spelling import Spelling


class Awaited(NamedTuple):
    """A plan that computes with some text of which its log has shown no value."""

    plan: Plan
    rows: RowType
    from_log: FromLog

    def is_shown_by(self, log_rows: pa.RecordBatch) -> bool:
        known = self.plan.conventions
        try:
            trial = _planned(self.plan.job, self.rows, known, partial(self.from_log.rows, log_rows))
        except InputError:  # The text has a type now, and the step cannot compute with that.
            return True
        return not known.undecided_in_rows <= trial.conventions.undecided_in_rows


class Learning:
    """The plans of one lowering. It goes on from an `earlier` one of the same run, or from what a snapshot `saved`."""

    def __init__(self, earlier: "Learning | None", saved: Mapping[str, Any] | None) -> None:
        self._plans: dict[str, Plan] = {}
        self._types: dict[str, pa.DataType] = {}
        self._uses = Counter[str]()
        self.awaited: list[Awaited] = []
        self._earlier_plans = {} if earlier is None else earlier._plans
        self._saved = (
            {} if saved is None else {key: Conventions.from_json(each) for key, each in saved["plans"].items()}
        )
        self._known_types = {} if earlier is None else earlier._types
        if saved is not None:
            schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(saved["functions"])))
            self._known_types = dict(zip(schema.names, schema.types, strict=True))

    def to_json(self) -> dict[str, Any]:
        functions = base64.b64encode(pa.schema(self._types).serialize().to_pybytes()).decode()
        return {"plans": {key: plan.conventions.to_json() for key, plan in self._plans.items()}, "functions": functions}

    def key_for(self, text: str) -> str:
        """Return the key for the next thing that a step with this text learns. No other step's change alters it."""
        digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:12]
        self._uses[digest] += 1
        return f"{digest} {self._uses[digest]}"

    def known_type(self, key: str) -> pa.DataType | None:
        """Return the type that a user's function has had so far."""
        return None if (type := self._known_types.get(key)) is None or pa.types.is_null(type) else type

    def note_type(self, key: str, type: pa.DataType) -> None:
        self._types[key] = type

    def planner(self, text: str, *, is_settled: bool) -> StagePlanner:
        """Return the planner for a step. Nothing is kept of one whose logs have yet to show their types."""
        return partial(self._plan, text, is_settled)

    def _plan(self, text: str, is_settled: bool, job: Options, rows: RowType) -> Plan:
        key, samples = self.key_for(text), partial(_samples, rows)
        known = self._saved.get(key)
        if (earlier := self._earlier_plans.get(key)) is not None:
            known = widened_plan(earlier, replace(rows, has_time=True).schema, None, given=rows.types).conventions
        if known is None:
            plan = _planned(job, rows, None, samples)
        else:
            if rows.from_log is not None or rows.sample() is not None:
                known = _completed(known, _planned(job, rows, known, samples).conventions)
            plan = _planned(job, rows, known, None)
        if rows.from_log is not None and plan.conventions.undecided_in_rows:
            self.awaited.append(Awaited(plan, rows, rows.from_log))
        if is_settled:
            self._plans[key] = plan
        return plan


def _samples(rows: RowType) -> Iterator[pa.RecordBatch]:
    """Yield the step's own sample, which is kept. Then yield all that the log's sample gives, which may be more."""
    if (sample := rows.sample()) is not None:
        yield sample
    if rows.from_log is not None and (sample := rows.from_log.sample()) is not None:
        yield from rows.from_log.rows(sample)


def _planned(
    job: Options, rows: RowType, known: Conventions | None, samples: Callable[[], Iterable[pa.RecordBatch]] | None
) -> Plan:
    """Plan a stage by the `known` conventions, and learn from the `samples` what those leave open."""
    readers = {"time": TimeReader(STAGE_TIME, rows.time_type, None, Spelling())}
    return Plan(
        job,
        replace(rows, has_time=True).schema,
        learned=None if known is None else Learned(readers, known),
        guesses_types=not rows.guessed.isdisjoint([*job.key, *job.lookup]),
        whole=samples,
        given=rows.types,
        awaits_text=rows.from_log is not None,
    )


def _completed(known: Conventions, fresh: Conventions) -> Conventions:
    """Add the types of the texts that had shown no value before."""
    of_results = {**fresh.made_in_results, **known.made_in_results}
    return replace(known, made_in_rows=fresh.made_in_rows, made_in_results=of_results)
