"""Pickles name only public modules, and those of earlier releases still load."""

import json
import pickle
import pickletools
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from deltalake import DeltaTable, write_deltalake

import engine
from engine import Files, Flow, Job, aggregates, doctor, tune, watermarks, windows
from engine._plan.widening import WiderTypes
from tests.flows.logs import counted
from tests.stored import VERSIONS
from tests.stored.pickles import LOG, descriptions, jobs_and_joins, outputs

pytestmark = pytest.mark.filterwarnings("ignore::engine.LateRowsWarning")


@pytest.fixture(scope="module")
def objects():
    return descriptions() | outputs() | newer_objects()


def newer_objects():
    """Return an object of each public class that the last release did not have."""
    flow = Flow(time="ts", watermark="monotonic()").rolling(key="k", columns={"n": "count(over=1m)"})
    outcomes = {"flow_result": flow.run(LOG), "flow_diagnosis": doctor(flow, LOG)}
    return {"flow": flow, "top_k": aggregates.TopK("v", 2), **outcomes, "flow_tuning": tune(flow, LOG, ["monotonic()"])}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pickles")
    shutil.unpack_archive(VERSIONS[1] / "pickles.tar.xz", folder)
    return folder


def names_in(value):
    """Return the module and name of all that the pickle imports from us. Protocol 3 spells each out in one opcode."""
    opcodes = pickletools.genops(pickle.dumps(value, protocol=3))
    named = (tuple(argument.split()) for opcode, argument, _ in opcodes if opcode.name == "GLOBAL")
    return {(module, name) for module, name in named if module.partition(".")[0] == "engine"}


def private_names_in(value):
    return {pair for pair in names_in(value) if "._" in pair[0] or pair[1] not in sys.modules[pair[0]].__all__}


def test_pickles_name_only_public_modules(objects, tmp_path):
    write_deltalake(tmp_path, LOG.select(["v"]))
    assert private_names_in([objects, Files(DeltaTable(tmp_path))]) == set()


def test_the_objects_cover_every_public_class(objects):
    exported = {name for module in (engine, aggregates, watermarks, windows) for name in module.__all__}
    bases, streams = {"Aggregate", "Strategy", "Window"}, {"Stream", "JoinStream", "FlowStream", "Replay"}
    missing = {name for name in exported if name[0].isupper()} - {name for _, name in names_in(objects)}
    assert missing == bases | streams | {"LateRowsWarning"}


def test_every_error_that_can_reach_a_program_has_a_public_name():
    kinds = [engine.FloodmarkError, engine.FloodmarkWarning]
    for kind in kinds:
        kinds += kind.__subclasses__()
    assert private_names_in([kind for kind in kinds if not issubclass(kind, WiderTypes)]) == set()


def test_a_copy_is_the_same(objects):
    copies = pickle.loads(pickle.dumps(objects))
    assert {name: str(copy) for name, copy in copies.items()} == {name: str(each) for name, each in objects.items()}
    assert {name: copies[name] for name in descriptions()} == descriptions()


def loaded(folder, name):
    return pickle.loads((folder / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", [name for name in descriptions() if name not in jobs_and_joins()])
def test_a_released_description_loads(released, name):
    old, new = loaded(released, name), descriptions()[name]
    assert old == new if name != "side" else old == new.replace(ambiguous=old.ambiguous)
    assert private_names_in(old) == set()


@pytest.mark.parametrize("name", jobs_and_joins())
def test_a_released_job_or_join_runs(released, name):
    old, new = loaded(released, name), jobs_and_joins()[name]
    logs = [LOG] if isinstance(new, Job) else [LOG, LOG]
    assert old == new == old.replace() == pickle.loads(pickle.dumps(old))
    assert old.run(*logs).to_polars().equals(new.run(*logs).to_polars())
    assert private_names_in(old) == set()


def test_released_results_and_errors_load(released, objects, tmp_path):
    texts = json.loads((released / "texts.json").read_text())
    old = {name: loaded(released, name) for name in outputs()}
    for name, value in old.items():
        assert type(value) is type(objects[name]) or isinstance(value, engine.InputError), name
        assert str(value), name  # The wording of reports may change, but all that they print must be there.
    assert [str(old[name]) for name in ("explanation", "no_files")] == [texts["explanation"], texts["no_files"]]
    assert old["result"].windows == objects["result"].windows
    assert (old["stats"].rows, old["stats"].this_call.late) == (8, 3)
    assert counted(old["join_result"].joined) == counted(objects["join_result"].joined)
    assert old["join_result"].left.stats.unmatched == objects["join_result"].left.stats.unmatched
    assert old["diagnosis"].profile.rows == old["join_diagnosis"].left.stats.rows == old["tuning"].rows == 8
    for name in ("diagnosis", "tuning"):
        old[name].write_report(tmp_path / f"{name}.html")
    assert private_names_in(old) == set()


def test_a_released_pickle_loads_before_anything_is_imported(released):
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).stats.rows)"
    given = (released / "join_result.pickle").read_bytes()
    ran = subprocess.run(
        [sys.executable, "-c", program], input=given, capture_output=True, cwd=Path(__file__).parents[2]
    )
    assert ran.stdout == b"16\n", ran.stderr
