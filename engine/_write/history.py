"""Which earlier calls a checkpoint folder keeps, and going back to one."""

from dataclasses import dataclass, replace
from pathlib import Path

from engine._errors import StateError
from engine._write.manifest import Manifest


@dataclass(frozen=True)
class GoingOn:
    """How a call takes up its checkpoint."""

    upgrade: bool = False
    keep: int | None = None
    rewind_to: int | None = None


def with_history(manifest: Manifest, last: Manifest | None, wishes: GoingOn, *, has_leapt: bool) -> Manifest:
    """`has_leapt` if this call has seen the watermark far ahead of the log."""
    if last is None:
        first = int(manifest.has_ended)
        return replace(manifest, calls=first, keeps=wishes.keep or 1, before_leap=0 if has_leapt else None)
    calls, keeps = last.calls + manifest.has_ended, wishes.keep or last.keeps
    before_leap = call_before_leap(last) if has_leapt else None if manifest.has_ended else last.before_leap
    known = last.kept | ({str(last.calls): last.files} if last.has_ended else {})
    kept = {
        call: files
        for call, files in known.items()
        if int(call) > calls - keeps or int(call) in (before_leap, wishes.rewind_to)
    }
    return replace(manifest, calls=calls, keeps=keeps, kept=kept, before_leap=before_leap)


def call_before_leap(last: Manifest | None) -> int:
    """The one to go back to, for a call that finds the watermark far ahead; 0 if it is not kept."""
    if last is None:
        return 0
    call = last.calls if last.before_leap is None else last.before_leap
    return call if call in last.calls_kept else 0


def manifest_of_call(folder: Path, last: Manifest, call: int) -> Manifest:
    return last if last.has_ended and call == last.calls else Manifest.read(folder / last.name_for(call))


def rewound(folder: Path, last: Manifest | None, call: int) -> Manifest:
    if last is None or call not in last.calls_kept:
        kept = ", ".join(map(str, last.calls_kept)) if last else ""
        raise StateError(
            f"The checkpoint in {folder} cannot go back to call {call}: it keeps the end of "
            f"{f'these calls: {kept}' if kept else 'no call'}. keep_checkpoints (--keep-checkpoints) keeps more."
        )
    kept_before = {each: files for each, files in last.kept.items() if int(each) < call}
    return replace(manifest_of_call(folder, last, call), staged={}, keeps=last.keeps, kept=kept_before, is_rewound=True)
