"""A Hypothesis strategy for jobs that use the stages around the windows."""

from dataclasses import replace

import pyarrow as pa
from hypothesis import strategies as st

from engine import Lookup
from engine._spec.windows import Calendar, Session, overlaps, parse_window
from tests.custom import Spread, WeightedMean
from tests.generators import BUILT_IN_AGGREGATES, WINDOW_KINDS, cases, draw_window

CALLS = [
    *("median(value)", "quantile(real, 0.9)", "quantile(value, 25%)", "quantile(value, 1)", "median(price)"),
    *("approx_percentile(value, 90%)", "approx_percentile(value, 0)", "increase(value)", "increase(real)"),
    *("min_by(text, value)", "max_by(value, real)", "max_by(price, text)", "min_by(ts, price)", "max_by(real, ts)"),
    *("count(where=value > 9)", "sum(value * 3 - 1)", "last(text, where=real < 5)", "count(text, where=value < 20)"),
    *("max(value + real)", "count_distinct(value % 3, where=value > 2)", "min_by(real, value, where=real > 1)"),
    *("sum(price, where=value > 4)", "collect(value if real > 4 else -1, where=real > 0)"),
    *("top_k(value, 3)", "top_k(text, 2, by=value)", "top_k(real, 1)", "top_k(ts, 4, by=text)", "top_k(price, 2)"),
    *("top_k(real, 2, by=value % 2, where=real > 1)", "count_distinct(value, where=real > 3)"),
    WeightedMean("value", "value"),
    Spread("value", where="real > 2"),
]
FORMULAS = [
    "sum(value * 2) / n",
    "count(where=value > 9) / count()",
    "max(value) - min(value)",
    "coalesce(total, 0) + 1",
]
TABLE = pa.table(
    {"id": [0, 1, 3, 4, None, 7], "kind": ["a", "a", None, "a rather long name", "b", "c"], "rate": range(6)}
)


@st.composite
def pipelines(draw, windows=WINDOW_KINDS, **settings):
    case = draw(cases(windows=windows, **settings))

    def pick(*choices):
        return draw(st.sampled_from(choices))

    def sometimes(one_in):
        return draw(st.integers(1, one_in)) == one_in

    def span(low, high):
        return f"{draw(st.integers(low, high)) * case.tick}ns"

    def add_results(options, is_session, keys):
        """`n` and `total` are among its aggregates."""
        if not is_session and sometimes(2):
            options["fill"] = span(0, 25)
        if sometimes(4):
            options["having"] = pick("n != 1", "total > 12")
        if not is_session and options["emit"] == "final" and sometimes(2):
            by = pick("n", "total", *["extreme"] * ("extreme" in options["aggregates"]))
            per = ", ".join(keys[: draw(st.integers(0, len(keys)))])
            options["rank"] = (
                f"{pick('top', 'bottom')}({pick(1, 2, 3)}, by={by}, per=[{per}], ties={pick(True, False)})"
            )

    job, keys = case.job, list(case.job.key)
    is_session = isinstance(job.window, Session)
    extra = draw(st.lists(st.sampled_from(CALLS + CALLS + BUILT_IN_AGGREGATES), max_size=3))
    calls = {"n": "count()", "total": "sum(value)", "extreme": pick("max(real)", "min(text)", "max(price)")}
    calls |= {f"a{index}": each for index, each in enumerate(extra)}
    options = {"aggregates": dict(calls), "having": None, "emit": job.emit}
    if sometimes(2):
        options["aggregates"]["formula"] = pick(*FORMULAS)
    if is_session and sometimes(2):
        options["window"] = str(job.window).removesuffix(")") + f", within={span(1, 20)})"
    if sometimes(4):
        options["columns"] = {**job.columns, "half": "value // 2", "code": "half % 9"}
        options["lookup"] = {"code": Lookup(TABLE, on="id")}
        options["key"] = keys = [*keys[:1], "code.kind"]
        options["aggregates"]["rated"] = "sum(code.rate)"
    if sometimes(3):
        options["dedupe"] = pick("value", "text", ["text", "real"])
        if is_session or isinstance(job.window, Calendar) or sometimes(2):
            options["dedupe_for"] = span(0, 30)
    stages = pick(0, 0, 1, 1, 2)
    if stages:
        options |= {"emit": "final", "early": None}
    add_results(options, is_session, keys)
    job = job.replace(**options)

    window = job.window
    for left in reversed(range(stages)):
        keys = keys[: draw(st.integers(0, len(keys)))]
        aggregates = {
            "n": "count()",
            "total": "sum(total)",
            "order": pick("last(n)", "collect(n)", "max(window_start)"),
        }
        calls = {} if overlaps(window) else {name: f"merge({name})" for name in calls if name not in ("n", "total")}
        if not overlaps(window) and sometimes(2):
            aggregates["some"] = "merge(n, where=total > 9) + 1"
        kinds = ["tumbling", "sliding", "cumulative", "session", *["calendar"] * isinstance(case.job.window, Calendar)]
        options = {
            "key": keys,
            "aggregates": aggregates | calls,
            "window": draw_window(draw, kind := pick(*kinds), span),
        }
        options["emit"] = "final" if left else pick("final", "final", "updates", "changelog")
        if sometimes(4):
            options["where"] = "n != 2"
        add_results(options, kind == "session", keys)
        job, window = job.then(**options), parse_window(options["window"])
    return replace(case, job=job)
