"""The stages around the windows follow the model, however the rows are cut up, shared out or saved."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.api.test_against_model import fewer, model_of, paths_of_large_logs, tell, threads  # noqa: F401
from tests.compare import assert_same_output, counts_of, output_of, rows_of
from tests.effort import examples
from tests.generators import WINDOW_KINDS, steps
from tests.pipelines import pipelines


@pytest.mark.parametrize("kind", WINDOW_KINDS)
@fewer
@given(data=st.data())
def test_each_call_gives_what_the_model_gives(kind, data):
    case = data.draw(pipelines(windows=[kind]))
    stream, model = case.job.start(threads=data.draw(threads)), model_of(case)
    for step in data.draw(steps(case)):
        assert_same_output(case.job, output_of(case.apply(stream, step)), tell(model, step))
        assert counts_of(stream.stats) == model.counts
        if data.draw(st.integers(0, 2)) == 2:
            stream = case.job.restore(stream.snapshot(), threads=data.draw(threads))
    model.finish()
    assert_same_output(case.job, output_of(stream.finish()), model.take())
    assert counts_of(stream.stats) == model.counts
    assert stream.stats.open_windows == 0


@examples(50)
@given(pipelines(whole_log=True), threads)
def test_run_gives_what_the_model_gives(case, threads):
    model, result = model_of(case), case.job.run(case.table, threads=threads)
    assert_same_output(case.job, output_of(result), model.run(rows_of(case.table)))
    assert counts_of(result.stats) == model.counts


@fewer
@given(pipelines(), st.data())
def test_a_stream_with_no_rows_has_the_same_columns(case, data):
    assert case.job.start().finish().windows.column_names == case.job.run(case.table).windows.column_names
