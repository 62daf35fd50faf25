"""A finding names a fault, gives the evidence for it, and says how to fix it."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from engine._spec.changes import upgrade_note

CODES = (
    "unit-mismatch",
    "bad-times",
    "zone-offset",
    "files-overlap",
    "not-in-arrival-order",
    "clock-skew",
    "future-outlier",
    "idle-partition",
    "slow-partition",
    "watermark-stall",
    "late-share",
    "state-growth",
    "hot-key",
)
"""Causes come before their symptoms."""


@dataclass(frozen=True, kw_only=True)
class Finding:
    code: str
    severity: Literal["error", "warning"]
    message: str
    """The message says what is wrong, and gives the evidence."""
    fix: str
    """The fix says in words what to do."""
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The arguments for `Job.replace` that apply the fix. The mapping is empty if no option can cure the fault."""

    def __str__(self) -> str:
        return f"{self.severity}: {self.code}: {self.message} Fix: {self.fix}"


def finding(code: str, is_error: object, message: str, advice: str = "", **options: Any) -> Finding:
    """Make a finding whose fix says to set the `options`, if there are any, and continues with `advice`."""
    assert code in CODES
    options = {name: value if isinstance(value, int | tuple | None) else str(value) for name, value in options.items()}
    fix = advice
    if options:
        fix = " ".join(filter(None, [f"Set {_as_python_and_flags(options)}.", upgrade_note(list(options)), advice]))
    severity: Any = "error" if is_error else "warning"
    return Finding(code=code, severity=severity, message=message[0].upper() + message[1:], fix=fix, options=options)


def _as_python_and_flags(options: Mapping[str, Any]) -> str:
    python = ", ".join(f"{name}={value!r}" for name, value in options.items())
    texts = {
        name: ",".join(part or "" for part in value) if isinstance(value, tuple) else str(value)
        for name, value in options.items()
        if value is not None
    }
    flags = " ".join(f"--{name.replace('_', '-')} {shlex.quote(text)}" for name, text in texts.items())
    return f"{python} ({flags})"


def worst_first(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda each: (each.severity != "error", CODES.index(each.code)))
