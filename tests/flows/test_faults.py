"""A mistake in a flow is an error that names its step, and a function that fails loses nothing."""

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from engine import Flow, InputError, JobError
from engine._spec.flow_graph import MOST_LOGS, MOST_STEPS, MOST_STEPS_WITH_STATE
from tests.flows.logs import counted, log, values
from tests.folders import visible, write_files
from tests.spilling import spilling

pytestmark = pytest.mark.filterwarnings("ignore::engine.FloodmarkWarning")
A, B = (Flow(name=name, time="ts", watermark="bounded(2s)") for name in "ab")
ROWS = log([0, 1], k=["x", "y"], amount=[1, 2], nested=[[1], [2]])


@pytest.mark.parametrize(
    ("flow", "message"),
    [
        (A.where("amuont > 1").select("k"), r"step 1 \(where\).*no column 'amuont'. Did you mean 'amount'"),
        (A.sort().columns({"x": "amuont"}), r"step 2 \(columns\).*Did you mean 'amount'"),
        (A.select("k").select("amount"), r"step 2 \(select\).*no column 'amount'. Choose from 'k'\."),
        (A.window("tumbling(1s)", aggregates={"s": "sum(amuont)"}), r"step 1 \(window\).*Did you mean 'amount'"),
        (A.window("tumbling(1s)").where("cuont > 1").select("window_end"), r"step 2 \(where\).*Did you mean 'count'"),
        (A.window("tumbling(1s)", aggregates={"s": "sum(nested)"}), r"step 1 \(window\)"),
        (A.sort().window("tumbling(1s)", aggregates={"s": "sum(nested)"}), r"step 2 \(window\)"),
        (A.rolling(key="nested", columns={"n": "count()"}), r"step 1 \(rolling\).*cannot be a key"),
        (A.dedupe("nested", within="1s"), r"step 1 \(dedupe\).*cannot tell duplicates apart"),
        (A.explode("amount"), r"step 1 \(explode\).*has the type int64"),
        (A.where("amount + 1"), r"step 1 \(where\).*must be true or false"),
        (A.sequence(steps={"one": "kind == 1"}), r"step 1 \(sequence\).*no column 'kind'"),
        (A.join(B, key="k", right_key="kk", match="asof()"), r"log 'b', for step 1 \(join\).*no column 'kk'"),
        (A.join(B, match="asof()").join(B, match="asof()"), r"step 2 \(join\).*'ts_right' is taken too"),
        (A.join(B, match="asof()").window("tumbling(1s)", key="zz"), r"step 2 \(window\).*no column 'zz'\.$"),
        (A.join(B, match="asof()").select("amuont_right"), r"step 2 \(select\).*Did you mean 'amount_right'\?$"),
        (A.join(B, match="interval(0s, 1s)", condition="amuont > 1").select("k"), r"has\. Did you mean 'amount'\?\n"),
        (A.sequence(steps={"one": "k == 'x'"}).select("one.amuont"), r"Did you mean 'one.amount'\?$"),
        (A.columns({"total": "amount"}).select("totl"), r"Did you mean 'total'\?$"),
        (A.rolling(columns={"x": "sum(amount) * 4611686018427387904"}), r"^In step 1 \(rolling\).*does not fit"),
        (A.rolling(columns={"x": "sum(amount * 4611686018427387904)"}), r"^In step 1 \(rolling\).*does not fit"),
        (A.sequence(steps={"one": "int(k) > 0"}), r"^In step 1 \(sequence\).*'x'"),
        (
            A.join(B, match="interval(0s, 0s)", condition="int(k) > amount_right"),
            r"^In step 1 \(join\).*not a whole number",
        ),
        (A.union(B.columns({"k": "amount"})), r"step 2 \(union\).*'k' is string in one input and int64"),
        (A.union(B.with_log("b", time_zone="UTC")), r"step 1 \(union\).*Set time_zone"),
    ],
)
def test_a_wrong_name_or_type_names_its_step(flow, message):
    with pytest.raises((InputError, JobError), match=message) as caught:
        flow.run(dict.fromkeys(flow.logs, ROWS))
    assert "tick" not in str(caught.value)
    assert "\\x00" not in str(caught.value)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Flow(time="ts", window="tumbling(1s)"), "belongs to a step"),
        (lambda: Flow(name="../x", time="ts"), "cannot be called"),
        (lambda: Flow(), "needs the option time"),
        (lambda: A.union(Flow(name="a", time="other")), "Two different logs are called 'a'"),
        (lambda: A.where("1 +"), "In where"),
        (lambda: A.select(), "at least one column"),
        (lambda: A.join("b.csv", match="asof()"), "takes other flows"),
        (lambda: A.join(B, key="k", right_key=["k", "j"], match="asof()"), "same number of columns"),
        (lambda: A.join(B, match="asof(direction=forward)").sort(), "Give asof a limit"),
        (lambda: A.window("tumbling(1s)", emit="updates").select("count").sort(), "needs emit='final'"),
        (lambda: A.window("tumbling(1s)", emit="updates").union(B).sort(), "needs emit='final'"),
        (lambda: A.dedupe("id").sort(), "Set within"),
        (lambda: A.dedupe("id").start(), "Set within"),
        (lambda: A.sort().window("tumbling(1s)", aggregates={"n": "merge(n)"}), "of the window before"),
        (lambda: A.with_log("a", watermark_per="key").sort(), "needs one watermark for all keys"),
        (
            lambda: A.with_log("a", watermark_per="key").where("v > 0").window("tumbling(1s)", key="k").start(),
            "straight",
        ),
    ],
)
def test_a_flow_is_checked_when_it_is_built(build, message):
    with pytest.raises(JobError, match=message):
        build()


def test_a_misspelt_column_of_several_logs_gets_a_suggestion_from_files_and_from_pushes(tmp_path):
    flow, source = A.union(B).select("amuont"), write_files(tmp_path / "log", ROWS, 1, 2)
    for call in (
        lambda: flow.replay({"a": source, "b": source}),
        lambda: flow.write({"a": source, "b": source}, tmp_path / "out"),
        lambda: flow.start().push(a=ROWS, b=ROWS),
    ):
        with pytest.raises(InputError, match=r"no column 'amuont'\. Did you mean 'amount'"):
            call()


def test_a_flow_runs_at_its_limits_and_is_refused_past_them():
    flow = A
    for _ in range(MOST_STEPS_WITH_STATE):
        flow = flow.window("tumbling(1s)", key="k", aggregates={"amount": "last(amount)"}, fill="0s")
    with pytest.raises(JobError, match=f"{MOST_STEPS_WITH_STATE} steps that keep state"):
        flow.sort()
    for _ in range(MOST_STEPS - MOST_STEPS_WITH_STATE):
        flow = flow.where("amount > 0")
    with pytest.raises(JobError, match=f"{MOST_STEPS} steps,"):
        flow.select("k")
    assert values(flow.run(ROWS), "k", "amount") == [("x", 1), ("y", 2)]
    with pytest.raises(JobError, match=f"{MOST_LOGS} logs"):
        A.union(*(Flow(name=f"log{number}", time="ts") for number in range(10_000)))


class Fickle:
    """Doubles `amount`, except while it has a fault."""

    fault = None

    def __call__(self, rows):
        if self.fault == "raises" or (self.fault == "poisoned" and pc.any(pc.equal(rows["amount"], 25)).as_py()):
            raise KeyError("away")
        return {"short": [1] * (len(rows) + 1), "scalar": 7, "text": ["x"] * len(rows)}.get(
            self.fault, pc.multiply(rows["amount"], 2)
        )


PLACES = {
    "first": lambda function: A.columns({"twice": function}).rolling(columns={"total": "sum(twice)"}),
    "in a branch": lambda function: A.dedupe("amount", within="1m").columns({"twice": function}).union(A),
    "last": lambda function: A.rolling(key="k", columns={"n": "count()"}).columns({"twice": function}),
    "between": lambda function: A.sort().columns({"twice": function}).rolling(columns={"total": "sum(twice)"}),
}
LONG = log(range(40), k=[str(number % 3) for number in range(40)], amount=range(40))


@pytest.mark.parametrize("fault", ["raises", "poisoned", "short", "scalar", "text"])
@pytest.mark.parametrize("place", PLACES)
def test_a_push_whose_function_fails_leaves_the_stream_as_it_was(place, fault, monkeypatch):
    if fault == "poisoned":  # The stream must then repeat earlier calls to get back.
        monkeypatch.setattr("engine._api.undoing.UndoingSession._state_bytes", lambda self: 1 << 30)
    flow = PLACES[place](function := Fickle())
    stream = flow.start()
    results = [stream.push(LONG[:10]), stream.push(LONG[10:20])]
    before, function.fault = stream.stats, fault
    for _ in range(2):
        with pytest.raises(InputError, match=r"step \d \(columns\): The function for 'twice'"):
            stream.push(LONG[20:30])
        assert stream.stats == before
    function.fault = None
    results += [stream.push(LONG[20:]), stream.finish()]
    whole = flow.run(LONG)
    assert counted(*(each.rows for each in results)) == counted(whole.rows)
    assert (stream.stats.rows, stream.stats.emitted) == (40, len(whole.rows))


def test_a_stream_gets_back_later_if_its_function_fails_on_earlier_rows_too(monkeypatch):
    monkeypatch.setattr("engine._api.undoing.UndoingSession._state_bytes", lambda self: 1 << 30)
    flow = PLACES["between"](function := Fickle())
    with spilling() as limits:
        stream = flow.start(**limits)
        results = [stream.push(LONG[:10]), stream.push(LONG[10:])]
        before, function.fault = stream.stats, "raises"
        for call in (stream.finish, stream.snapshot):
            with pytest.raises(InputError, match="KeyError"):
                call()
            assert stream.stats == before
        function.fault = None
        results.append(stream.finish())
    assert counted(*(each.rows for each in results)) == counted(flow.run(LONG).rows)


@pytest.mark.parametrize("place", PLACES)
def test_a_write_whose_function_fails_goes_on_from_its_checkpoint(place, tmp_path):
    flow, source = PLACES[place](function := Fickle()), write_files(tmp_path / "log", LONG, 4, 5)
    arguments = {"out": tmp_path / "out", "checkpoint": tmp_path / "saved", "checkpoint_every": 10}
    function.fault = "poisoned"
    with pytest.raises(InputError, match="KeyError") as caught:
        flow.write(source, **arguments)
    assert isinstance(caught.value.__cause__, KeyError)
    function.fault = None
    assert flow.write(source, **arguments).rows == 40
    assert counted(visible(tmp_path / "out", "rows")) == counted(flow.run(source).rows)


def test_a_fault_in_the_first_steps_of_one_log_changes_no_log():
    stream = A.columns({"big": "amount * 4611686018427387904"}).join(B, match="asof()").start()
    with pytest.raises(InputError, match=r"step 1 \(columns\).*does not fit"):
        stream.push({"b": ROWS, "a": ROWS})
    assert stream.stats.rows == 0
    assert stream.push({"b": ROWS, "a": pa.Table.slice(ROWS, 0, 1)}).stats.rows == 3
