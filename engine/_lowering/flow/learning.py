"""Keeps what the steps of a flow have learned from its first rows, so that their types stay the same for the run."""

import base64
import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from engine._errors import InputError
from engine._graph.row_type import RowType, StagePlanner
from engine._plan.conventions import Conventions, Learned
from engine._plan.plan import Plan
from engine._plan.widening import widened_plan
from engine._spec.options import STAGE_TIME, Options
from engine._times import TimeReader
from engine._times.spelling import Spelling


class Learning:
    """The plans of one lowering. It goes on from an `earlier` one of the same run, or from what a snapshot `saved`."""

    def __init__(self, earlier: "Learning | None", saved: Mapping[str, Any] | None) -> None:
        self._plans: dict[str, Plan] = {}
        self._types: dict[str, pa.DataType] = {}
        self._uses = Counter[str]()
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
        key, schema = self.key_for(text), replace(rows, has_time=True).schema
        known = self._saved.get(key)
        if (earlier := self._earlier_plans.get(key)) is not None:
            known = widened_plan(earlier, schema, None, given=rows.types).conventions
        if known is None:
            plan = _fresh_plan(job, schema, rows)
        else:
            with suppress(InputError):  # Text that these rows cannot settle may have been settled before.
                known = (
                    known if rows.sample() is None else _completed(known, _fresh_plan(job, schema, rows).conventions)
                )
            readers = {"time": TimeReader(STAGE_TIME, rows.time_type, None, Spelling())}
            plan = Plan(job, schema, learned=Learned(readers, known), given=rows.types)
        if is_settled:
            self._plans[key] = plan
        return plan


def _fresh_plan(job: Options, schema: pa.Schema, rows: RowType) -> Plan:
    def batches() -> Iterator[pa.RecordBatch]:
        if (sample := rows.sample()) is not None:
            yield sample

    guesses_types = not rows.guessed.isdisjoint([*job.key, *job.lookup])
    return Plan(job, schema, guesses_types=guesses_types, whole=batches, given=rows.types)


def _completed(known: Conventions, fresh: Conventions) -> Conventions:
    """Add the types of the texts that had shown no value before."""
    made = {name: {**getattr(fresh, name), **getattr(known, name)} for name in ("made_in_rows", "made_in_results")}
    return replace(known, made_in_rows=made["made_in_rows"], made_in_results=made["made_in_results"])
