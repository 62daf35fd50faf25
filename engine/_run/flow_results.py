"""Defines the results and the stats of a flow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields

import pyarrow as pa

from engine._run.counts import EMPTY, NOTHING, Size
from engine._run.log_state import LogState
from engine._run.result_base import ResultBase
from engine._run.results import Stats, account_of, stats_of
from engine._run.widened_tables import as_one_table


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class FlowStats(Stats):
    """The counts of all of a flow's logs together. With one log, they equal that log's own `Stats`.

    With several, the watermark and the other facts about time are only in `logs`.
    """

    logs: Mapping[str, Stats] = field(default_factory=dict, compare=False)
    """The counts of each log, by its name."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Stats):
            return NotImplemented
        names = [each.name for each in fields(Stats) if each.compare]
        are_alike = all(getattr(self, name) == getattr(other, name) for name in names)
        return are_alike and (not isinstance(other, FlowStats) or self.logs == other.logs)

    __hash__ = Stats.__hash__


def flow_stats(logs: Mapping[str, LogState], size: Size, emitted: int) -> FlowStats:
    if len(logs) == 1:
        ((name, log),) = logs.items()
        own = {name: stats_of(Stats, log.counts, log.status, size, emitted=emitted)}
        return stats_of(FlowStats, log.counts, log.status, size, emitted=emitted, logs=own)
    own = {name: stats_of(Stats, log.counts, log.status, EMPTY) for name, log in logs.items()}
    counts = sum((log.counts for log in logs.values()), NOTHING)
    status = {"state_bytes": sum(each.state_bytes for each in own.values())}
    return stats_of(FlowStats, counts, status, size, emitted=emitted, logs=own)


@dataclass(frozen=True, repr=False)
class LogResult:
    """What became of the rows of one of a flow's logs."""

    late: pa.Table
    """The rows that a step took as late, as they came, with `_row` and the `_watermark` that each met."""
    rejected: pa.Table
    """The rows that `on_invalid="reject"` set aside, with `_row` and `_reason`."""
    stats: Stats
    """The log's counts since the start."""

    def __repr__(self) -> str:
        return f"<LogResult: {len(self.late):,} late, {len(self.rejected):,} rejected>"


@dataclass(frozen=True, repr=False)
class FlowResult(ResultBase):
    """The rows that a flow has given, and what became of the rows of its logs."""

    rows: pa.Table
    """The rows of the last step."""
    logs: Mapping[str, LogResult]
    """Each log's late and rejected rows and its counts, by its name."""
    stats: FlowStats
    """The counts of all the logs together, since the start."""

    @property
    def late(self) -> pa.Table:
        """The late rows of the flow's only log."""
        return self._only_log("late").late

    @property
    def rejected(self) -> pa.Table:
        """The rejected rows of the flow's only log."""
        return self._only_log("rejected").rejected

    def _only_log(self, attribute: str) -> LogResult:
        if len(self.logs) > 1:
            raise AttributeError(f"This flow has several logs. Name one: logs[{next(iter(self.logs))!r}].{attribute}.")
        return next(iter(self.logs.values()))

    def __repr__(self) -> str:
        late, rejected = (sum(len(getattr(log, kind)) for log in self.logs.values()) for kind in ("late", "rejected"))
        return f"<FlowResult: {len(self.rows):,} rows, {late:,} late, {rejected:,} rejected>"

    def _tables(self) -> dict[str, pa.Table]:
        logs = self.logs.items()
        return {"rows": self.rows} | {
            f"{name}_{kind}": getattr(log, kind) for name, log in logs for kind in ("late", "rejected")
        }

    def _accounts(self) -> list[str]:
        if len(self.logs) == 1:
            return [account_of(self.stats)]
        return [f"{name}: {account_of(log.stats)}" for name, log in self.logs.items()]


def all_together(results: Sequence[FlowResult]) -> FlowResult:
    last = results[-1]
    if len(results) == 1:
        return last
    logs = {
        name: LogResult(
            as_one_table([each.logs[name].late for each in results]),
            as_one_table([each.logs[name].rejected for each in results]),
            log.stats,
        )
        for name, log in last.logs.items()
    }
    return FlowResult(as_one_table([each.rows for each in results]), logs, last.stats)
