"""A fault, its evidence and its cure."""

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
    """What is wrong, with the evidence."""
    fix: str
    """What to do about it, in words."""
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The fix as arguments for `Job.replace`; empty where no option can cure the fault."""

    def __str__(self) -> str:
        return f"{self.severity}: {self.code}: {self.message} Fix: {self.fix}"


def finding(code: str, is_error: object, message: str, advice: str = "", **options: Any) -> Finding:
    """The fix is to set the `options`, if there are any, and goes on with `advice`."""
    assert code in CODES
    options = {name: value if isinstance(value, int | tuple | None) else str(value) for name, value in options.items()}
    fix = (
        " ".join(filter(None, [f"Set {setting(options)}.", upgrade_note(list(options)), advice])) if options else advice
    )
    severity: Any = "error" if is_error else "warning"
    return Finding(code=code, severity=severity, message=message[0].upper() + message[1:], fix=fix, options=options)


def setting(options: Mapping[str, Any]) -> str:
    """Options as Python writes them, and then as flags."""
    python = ", ".join(f"{name}={value!r}" for name, value in options.items())
    return f"{python} ({flags(options)})"


def flags(options: Mapping[str, Any]) -> str:
    texts = {
        name: ",".join(part or "" for part in value) if isinstance(value, tuple) else str(value)
        for name, value in options.items()
        if value is not None
    }
    return " ".join(f"--{name.replace('_', '-')} {shlex.quote(text)}" for name, text in texts.items())


def worst_first(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda each: (each.severity != "error", CODES.index(each.code)))
