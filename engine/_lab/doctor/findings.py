"""A finding names a fault, gives the evidence for it, and says how to fix it."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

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
READING_CODES = ("unit-mismatch", "bad-times", "zone-offset", "files-overlap", "not-in-arrival-order")
STRAY_CODES = ("clock-skew", "future-outlier")
STALL_CODES = ("idle-partition", "watermark-stall")


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A finding is one fault that the doctor found in a log, or in the job that reads it."""

    code: str
    """The code names the kind of fault, such as "idle-partition"."""
    severity: Literal["error", "warning"]
    """An error stops a run, loses rows or keeps windows from firing."""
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
    severity: Any = "error" if is_error else "warning"
    bare = Finding(code=code, severity=severity, message=message[0].upper() + message[1:], fix="")
    return with_fix(bare, options, advice)


def with_fix(found: Finding, options: Mapping[str, Any], advice: str, *, flags: bool = True) -> Finding:
    """Return the finding with a fix that says to set the `options`, if there are any, and continues with `advice`."""
    fix = f"{instruction(options, flags=flags)} {advice}".strip()
    return replace(found, fix=fix, options=dict(options))


def advice_of(found: Finding) -> str:
    """Return the fix of a finding from `finding`, without the sentence that says what to set."""
    return found.fix.removeprefix(instruction(found.options)).lstrip()


def instruction(options: Mapping[str, Any], *, flags: bool = True) -> str:
    """Return a sentence that says to set the options, in Python and optionally as flags. No options give no text."""
    if not options:
        return ""
    python = ", ".join(f"{name}={value!r}" for name, value in options.items())
    texts = {
        name: ",".join("" if part is None else str(part) for part in value) if isinstance(value, tuple) else str(value)
        for name, value in options.items()
        if value is not None
    }
    spelled = " ".join(f"--{name.replace('_', '-')} {shlex.quote(text)}" for name, text in texts.items())
    return f"Set {python} ({spelled})." if flags and spelled else f"Set {python}."


def worst_first(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda each: (each.severity != "error", CODES.index(each.code)))
