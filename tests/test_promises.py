"""What was written against a release, or stored by it, works with every later one. See `stored/archive.py`."""

import json
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from pyarrow import feather

from engine import Job, Stats
from tests.compare import assert_same_output, counts_of, output_of
from tests.folders import TABLES, visible
from tests.stored import VERSIONS, interface
from tests.stored.archive import ARCHIVED, LOOKING_AHEAD, date_the_logs, labelled_log
from tests.stored.jobs import SAVED_AFTER

CHANGED_DEFAULTS = {("engine.Job", "time"), ("engine.Job", "window"), ("engine.Job", "ambiguous")}
"""The first two defaults only ever led to a JobError. CHANGELOG.md has the upgrade step for the third."""


@pytest.fixture(scope="module", params=VERSIONS, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def unpacked(release, tmp_path_factory):
    folder = tmp_path_factory.mktemp(release.name)
    shutil.unpack_archive(release / "jobs.tar.xz", folder)
    return folder


@pytest.fixture
def stored(unpacked, monkeypatch, name):
    monkeypatch.chdir(unpacked)
    date_the_logs()
    return Path(name)


@pytest.mark.parametrize("name", ARCHIVED)
def test_a_stored_job_loads(stored, name):
    job = pickle.loads((stored / "job.pickle").read_bytes())
    assert type(job) is Job
    assert job == ARCHIVED[name].replace(ambiguous=job.ambiguous) == job.replace()
    assert counts_of(job.run("logs").stats) == counts_of(Stats(**json.loads((stored / "whole/stats.json").read_text())))
    if name not in ("own", "guarded"):
        assert Job.from_toml(stored / "job.toml").replace(ambiguous=job.ambiguous) == job


@pytest.mark.parametrize("name", [name for name in ARCHIVED if name not in LOOKING_AHEAD])
@pytest.mark.parametrize("again", [False, True], ids=["directly", "saved again"])
def test_a_stored_snapshot_goes_on_as_it_did_in_its_release(stored, name, again):
    job = ARCHIVED[name]
    stream = job.restore((stored / "snapshot").read_bytes())
    stream = job.restore(stream.snapshot()) if again else stream
    results = stream.push(labelled_log()[SAVED_AFTER:]), stream.finish()
    then = SimpleNamespace(**{table: feather.read_table(stored / "rest" / table) for table in TABLES})
    assert_same_output(job, output_of(*results), output_of(then))
    assert [getattr(results[0], table).schema for table in TABLES] == [getattr(then, table).schema for table in TABLES]
    assert counts_of(stream.stats) == {"duplicates": 0} | json.loads((stored / "rest/counts.json").read_text())


@pytest.mark.parametrize("name", ARCHIVED)
def test_a_stored_checkpoint_ends_in_the_output_of_its_release(stored, name):
    job, stats = ARCHIVED[name], Stats(**json.loads((stored / "whole/stats.json").read_text()))
    saved = json.loads((stored / "saved/checkpoint.json").read_text())["checkpoint"]
    assert 0 < saved["stats"]["rows"] < stats.rows
    resumed = job.write("logs", stored / "out", checkpoint=stored / "saved")
    then = SimpleNamespace(**{table: visible(stored / "whole", table) for table in TABLES})
    assert_same_output(
        job, output_of(SimpleNamespace(**{t: visible(stored / "out", t) for t in TABLES})), output_of(then)
    )
    assert counts_of(resumed) == counts_of(stats)


def test_every_name_takes_the_arguments_that_it_took(release):
    now = interface.names()
    for name, then in json.loads((release / "interface.json").read_text())["names"].items():
        assert name in now
        if then is None:
            continue
        positional = [each for each in then if each[1] != "KEYWORD_ONLY"]
        assert [each for each in now[name] if each[1] != "KEYWORD_ONLY"][: len(positional)] == positional, name
        known = {each[0] for each in then}
        assert [each for each in then if each not in now[name] and (name, each[0]) not in CHANGED_DEFAULTS] == [], name
        assert [each for each in now[name] if each[0] not in known and len(each) < 3 and "VAR" not in each[1]] == [], (
            f"{name} needs more"
        )


def test_every_flag_is_still_there(release):
    then, now = json.loads((release / "interface.json").read_text())["flags"], interface.flags()
    assert {flag: now.get(flag) for flag in then} == then
