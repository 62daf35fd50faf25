"""Flows whose snapshots and pickles are kept with each format version, from version 3 on."""

import pickle
from pathlib import Path

from engine import Flow
from tests.stored.jobs import SAVED_AFTER

_A, _B = (Flow(name=name, time="ts", watermark="bounded(5s)", on_invalid="reject") for name in "ab")
_FEATURES = {
    "spent": "sum(price, over=20s)",
    "typical": "median(real, rows=4, closed=left)",
    "kinds": "count_distinct(text)",
    "sketched": "approx_distinct(amount)",
    "gap": "ts - lag(ts)",
}
_STEPS = {"low": "amount < 300", "high": "amount > 600", "last": "flag"}
_SESSIONS = _A.dedupe("amount", within="10s").window("session(3s)", key="flag", aggregates={"top": "top_k(real, 2)"})
FLOWS = {
    "rolling": _A.where("amount > 3").rolling(key="flag", columns=_FEATURES, forget_after="1m"),
    "sequence": _A.sequence(key="text", steps=_STEPS, within="30s").dedupe("low.amount", within="5s").sort(),
    "joined": _SESSIONS.join(_B.select("flag", "text"), key="flag", match="interval(-5s, 5s)", how="full"),
    "waiting": _A.window("sliding(6s, 2s)", key="flag", fill="4s").union(_B).window("tumbling(10s)"),
}


def stream_of(name, log):
    """Return the flow's stream after the first rows. The flow `waiting` has yet to see the types of one log."""
    stream = FLOWS[name].start(threads=1)
    stream.push(dict.fromkeys("a" if name == "waiting" else FLOWS[name].logs, log[:SAVED_AFTER]))
    return stream


def record_flows(log):
    for name in FLOWS:
        Path(f"{name}-flow.snapshot").write_bytes(stream_of(name, log).snapshot())
    Path("flows.pickle").write_bytes(pickle.dumps(FLOWS))
