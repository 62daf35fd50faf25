"""`Tuning` adds printing and the HTML report to the data of a `Comparison`."""

import io
import os
from dataclasses import dataclass

from engine._lab.tune.comparison import Comparison
from engine._run.display import text_html


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Tuning(Comparison):
    """A `Tuning` tells how each strategy did on a log. Printing it gives the table and the recommendation."""

    def write_report(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML page that works offline. This method needs the extra `report`."""
        from engine._lab.report import require_extra

        require_extra()
        from engine._lab.tune.page import write_report

        write_report(self, path)

    def __str__(self) -> str:
        from rich.console import Console

        from engine._lab.tune.summary import print_summary

        text = io.StringIO()
        print_summary(self, Console(file=text, width=1000, force_jupyter=False, color_system=None))
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def __repr__(self) -> str:
        return f"<Tuning: {len(self.table)} strategies over {self.rows:,} rows; recommended {self.recommended}>"

    def _repr_html_(self) -> str:
        return text_html(str(self))
