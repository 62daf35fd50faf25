"""Chooses the earlier calls of `write` that a checkpoint folder keeps, and rewinds to one of them.

A run that follows its log never completes a call. Its last checkpoint therefore counts as the end of a call whenever
the run is started again, once an hour, and whenever the watermark jumps after it.
"""

from dataclasses import dataclass, replace
from time import monotonic

from engine._errors import StateError
from engine._write.manifest import Manifest
from engine._write.store import CheckpointFolder

_FOLLOWED_CALL_SECONDS, _FOLLOWED_CALLS_KEPT = 3600.0, 3
_JUMP_NANOS = 86_400 * 10**9
"""A rise of the watermark between two commits counts as a jump above this size. Every leap is at least a jump."""
_ROWS_TO_JUDGE = 10
"""A call that has consumed fewer rows cannot tell whether the watermark is far ahead of them."""


@dataclass(frozen=True)
class ResumeOptions:
    """The options of `write` for resuming: `upgrade`, `keep_checkpoints` and `rewind_to`."""

    upgrade: bool = False
    keep: int | None = None
    rewind_to: int | None = None


class CallHistory:
    """Numbers the calls of a run, and chooses those that each commit keeps."""

    def __init__(self, options: ResumeOptions, *, follows: bool) -> None:
        self._options, self._follows = options, follows
        self._call_began: float | None = None
        """When the current call made its first commit, or None until this process has committed."""
        self._rows = 0
        # These hold each input's watermark in nanoseconds, at the last commit and now.
        self._committed: dict[int, int | None] = {}
        self._watermarks: dict[int, int | None] = {}
        self._before_leap: int | None = None

    def see(self, input: int, rows: int, watermark: int | None) -> None:
        """Record consumed rows and the input's watermark. The first watermark given is that of the last commit."""
        self._rows += rows
        self._watermarks[input] = watermark
        self._committed.setdefault(input, watermark)

    def _has_jumped(self, input: int) -> bool:
        before, now = self._committed[input], self._watermarks[input]
        return before is not None and now is not None and now - before > _JUMP_NANOS

    def note_leap(self, input: int, last: Manifest | None) -> int:
        """Keep the last call before an input's watermark leapt far ahead of its rows. Return its number, or 0."""
        if last is None:
            call = 0
        elif last.before_leap is not None:
            call = last.before_leap
        elif self._has_jumped(input) or self._committed[input] is None:
            call = last.call or last.calls
        elif last.follows or self._follows:
            call = last.before_jump or 0
        else:
            # A call that finds the watermark unmoved has inherited the leap from an earlier one.
            is_inherited = self._call_began is None and self._watermarks[input] == self._committed[input]
            call = 0 if is_inherited else last.calls
        if self._before_leap is None:
            self._before_leap = call if last is not None and call in last.calls_kept else 0
        return self._before_leap

    def begins_call(self, last: Manifest | None) -> bool:
        """Whether the next commit is the first of a call, so that `last` ends the one before."""
        if last is None or self._call_began is None or any(map(self._has_jumped, self._watermarks)):
            return True
        is_new_leap = self._before_leap == last.call != last.before_leap
        return is_new_leap or monotonic() - self._call_began >= _FOLLOWED_CALL_SECONDS

    def added_to(self, manifest: Manifest, last: Manifest | None, *, begins_call: bool) -> Manifest:
        """Return the next commit's manifest with its count of calls, and with the calls that it keeps."""
        has_jumped, began = any(map(self._has_jumped, self._watermarks)), self._call_began
        self._committed = dict(self._watermarks)
        if last is None:
            self._call_began, keeps = monotonic(), self._options.keep or (_FOLLOWED_CALLS_KEPT if self._follows else 1)
            return replace(manifest, calls=int(manifest.has_ended), keeps=keeps, before_leap=self._before_leap)
        calls, known, before_jump = last.calls, dict(last.kept), last.before_jump
        if begins_call:
            self._call_began = monotonic()
            if last.call is not None:
                calls, known[str(last.call)] = last.call, last.files
                before_jump = last.call if has_jumped else before_jump
        has_call_ended = manifest.has_ended or (began is not None and calls > last.calls)
        calls, keeps = calls + manifest.has_ended, self._options.keep or last.keeps
        before_leap = self._before_leap
        if before_leap is None and not (has_call_ended and self._rows >= _ROWS_TO_JUDGE):
            before_leap = last.before_leap
        before_jump = before_jump if self._follows else None
        pinned = before_leap, before_jump, self._options.rewind_to
        kept = {call: files for call, files in known.items() if int(call) > calls - keeps or int(call) in pinned}
        return replace(manifest, calls=calls, keeps=keeps, kept=kept, before_leap=before_leap, before_jump=before_jump)


def rewound(store: CheckpointFolder, last: Manifest | None, call: int) -> Manifest:
    """Return the manifest with which a kept call ended, updated to the present state of its output files."""
    if last is None or call not in last.calls_kept:
        kept = ", ".join(map(str, last.calls_kept)) if last else ""
        raise StateError(
            f"The checkpoint in {store.path} cannot go back to call {call}: it keeps the end of "
            f"{f'these calls: {kept}' if kept else 'no call'}. keep_checkpoints (--keep-checkpoints) keeps more."
        )
    then = store.manifest_of_call(last, call)
    # Since that call, its files may have been rewritten, or dropped from the list by a run that follows.
    output = {name: last.output[name] for name in then.output if name in last.output}
    unlisted = {table: min(count, then.counts[table]) for table, count in last.unlisted.items()}
    return replace(
        then,
        output=output,
        unlisted=unlisted,
        staged={name: staged for name, staged in last.staged.items() if name in output},
        keeps=last.keeps,
        kept={each: files for each, files in last.kept.items() if int(each) < call},
        is_uniform=False,
    )
