"""The option `rank`, and the parsing of its text."""

from dataclasses import dataclass
from functools import partial

from engine._errors import JobError
from engine._spec.grammar import call_text, column_name, items_of, parse_call, quote, unquoted
from engine._spec.quantities import parse_count, show

RANK_COLUMN = "_rank"
_MOST_RANKS = 1_000_000_000


@dataclass(frozen=True)
class Ranking:
    """The `n` best keys of each window by the aggregate `by`, for each value of the key columns `per`."""

    highest: bool
    n: int
    by: str
    per: tuple[str, ...]
    ties: bool

    def __str__(self) -> str:
        per = f"[{', '.join(map(quote, self.per))}]" if self.per else None
        name = "top" if self.highest else "bottom"
        return call_text(name, self.n, by=quote(self.by), per=per, ties="true" if self.ties else None)


def _ranking(highest: bool, n: str, by: str, per: str = "none", ties: str = "false") -> Ranking:
    if ties.lower() not in ("true", "false"):
        raise JobError(f"A rank's ties must be true or false, not {show(ties)}.")
    if per[:1] + per[-1:] in ("[]", "()"):
        columns = [unquoted(each) for each in items_of(per[1:-1], f"Cannot read the rank's per, {show(per)},")]
    else:
        columns = [] if per.lower() == "none" else [per]
    count = parse_count(n, "A rank's n", _MOST_RANKS)
    return Ranking(
        highest, count, column_name(by, "A rank's by"), tuple(dict.fromkeys(columns)), ties.lower() == "true"
    )


def parse_ranking(value: object) -> Ranking | None:
    if value is None or isinstance(value, Ranking):
        return value
    if not isinstance(value, str):
        raise JobError(f"rank cannot be {show(value)}. Give text such as 'top(3, by=total)'.")
    makers = {"top": partial(_ranking, True), "bottom": partial(_ranking, False)}
    return parse_call(value, "rank", makers, "top(3, by=total)")
