"""State on disk changes no result."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.api.test_against_model import model_of, paths_of_large_logs, tell, threads  # noqa: F401
from tests.compare import assert_same_output, counts_of, output_of, rows_of
from tests.effort import examples
from tests.generators import WINDOW_KINDS, cases, steps
from tests.pipelines import pipelines
from tests.pools import InProcess, assert_same_folders, assert_same_stats, standing_in
from tests.ray.test_ray_path import SIZES, draw_log
from tests.spilling import rooms, spilling

fewer = examples(5)
limits = st.sampled_from([1, 1, 6000, 40_000])


@pytest.mark.parametrize("kind", WINDOW_KINDS)
@fewer
@given(data=st.data())
def test_each_call_gives_what_the_model_gives(kind, data):
    case = data.draw(pipelines(windows=[kind]) | cases(windows=[kind]))
    with spilling(data.draw(rooms), data.draw(limits)) as spill:
        stream, model = case.job.start(threads=data.draw(threads), **spill), model_of(case)
        for step in data.draw(steps(case)):
            assert_same_output(case.job, output_of(case.apply(stream, step)), tell(model, step))
            if data.draw(st.integers(0, 3)) == 3:
                saved = stream.snapshot()
                assert counts_of(stream.stats) == model.counts
                assert stream.explain() == case.job.restore(saved).explain()
                stream.finish()
                stream = case.job.restore(saved, threads=data.draw(threads), **spill)
        model.finish()
        assert_same_output(case.job, output_of(stream.finish()), model.take())
    assert counts_of(stream.stats) == model.counts
    assert stream.stats.open_windows == 0


@pytest.mark.parametrize("kind", WINDOW_KINDS)
@fewer
@given(data=st.data())
def test_run_gives_what_the_model_gives(kind, data):
    case = data.draw(pipelines(windows=[kind], whole_log=True) | cases(windows=[kind], whole_log=True))
    model, rows = model_of(case), data.draw(st.sampled_from([3, 8, 50]))
    with (
        spilling(data.draw(rooms), data.draw(limits)) as spill,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr("engine._run.log.Log.parts.__defaults__", (None, rows))
        patch.setattr("engine._exec.disk.buckets.Buckets.is_overdue", lambda self, *_, **__: self.backlog_bytes > 9000)
        result = case.job.run(case.table, threads=data.draw(threads), **spill)
    assert_same_output(case.job, output_of(result), model.run(rows_of(case.table)))
    assert counts_of(result.stats) == model.counts


@examples(10)
@given(st.data())
def test_a_checkpoint_goes_on_in_memory_on_disk_or_on_a_pool(data):
    case = data.draw(cases(sizes=SIZES) | pipelines(sizes=SIZES))
    with (
        spilling(data.draw(rooms), data.draw(limits)) as spill,
        tempfile.TemporaryDirectory() as name,
        standing_in(InProcess(3, twice=data.draw(st.booleans()))),
    ):
        folder = Path(name)
        files = sorted(draw_log(data, case, folder).iterdir())
        expected = case.job.write(files, folder / "plain")
        for count in [*range(1, len(files), 2), len(files)]:
            ways = [spill, spill | {"ray": "auto"}, spill | {"checkpoint_every": 20}, {}]
            arguments = {
                "checkpoint": folder / "saved",
                "finish": count == len(files),
                **data.draw(st.sampled_from(ways)),
            }
            stats = case.job.write(files[:count], folder / "out", **arguments)
        assert_same_stats(stats, expected)
        assert_same_folders(case.job, folder / "out", folder / "plain")
