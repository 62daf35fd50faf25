"""`Tuning` adds printing and the HTML report to the data of a `Comparison`, and `FlowTuning` has one for each log."""

import io
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from engine._lab.tune.advice import label
from engine._lab.tune.comparison import Comparison


def _write_report(logs: Mapping[str, Comparison], path: str | os.PathLike[str]) -> None:
    from engine._display import require_extra

    require_extra()
    from engine._lab.tune.page import write_report

    write_report(logs, path)


def _html_of(logs: Mapping[str, Comparison]) -> str:
    from engine._lab.tune.notebook import html_of

    return html_of(logs)


def _text_of(logs: Mapping[str, Comparison]) -> str:
    from rich.console import Console

    from engine._lab.tune.summary import print_summaries

    text = io.StringIO()
    print_summaries(logs, Console(file=text, width=1000, force_jupyter=False, color_system=None))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Tuning(Comparison):
    """A `Tuning` tells how each strategy did on a log. Printing it gives the table and the recommendation."""

    def write_report(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML page that works offline. This method needs the extra `report`."""
        _write_report({"": self}, path)

    def __str__(self) -> str:
        return _text_of({"": self})

    def __repr__(self) -> str:
        recommended = self.recommended and label(self, self.recommended)
        return f"<Tuning: {len(self.table)} strategies over {self.rows:,} rows; recommended {recommended}>"

    def _repr_html_(self) -> str:
        return _html_of({"": self})


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class FlowTuning:
    """`tune` returns this for a join or a flow, whose logs each have a watermark of their own."""

    logs: Mapping[str, Tuning]
    """Each log has its tuning here, under its name."""

    @property
    def job(self) -> Any:
        """This is the join or the flow with all that `tune` recommends, or None if a log cannot keep the limits."""
        return next(iter(self.logs.values())).job

    def write_report(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML page that works offline, with a section for each log. This method needs the extra `report`."""
        _write_report(self.logs, path)

    def __str__(self) -> str:
        return _text_of(self.logs)

    def __repr__(self) -> str:
        picks = (f"{name} {each.recommended and label(each, each.recommended)}" for name, each in self.logs.items())
        return f"<FlowTuning: {', '.join(picks)}>"

    def _repr_html_(self) -> str:
        return _html_of(self.logs)
