"""A notebook shows a tuning and a diagnosis as text, tables and a chart."""

import sys
from html.parser import HTMLParser

import pyarrow as pa
import pytest

from engine import Flow, Job, doctor, tune
from tests.doctoring import sample

NAME = "<i>$a$&amp;</i>"
LOG = sample("silent-partition", 20_000)
LOG = LOG.append_column(NAME, pa.array([f"{NAME}{each}" for each in LOG["partition"].to_pylist()]))
OPTIONS = {"time": "ts", "arrival": "arrival", "partition": NAME, "watermark": "monotonic()"}
JOB = Job(window="tumbling(10s)", **OPTIONS)


class Shown(HTMLParser):
    def __init__(self, value):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(value._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize(("study", "tables", "cell"), [(tune, 1, "hindsight()"), (doctor, 2, f"'{NAME}3'")])
def test_tables_and_a_chart_with_the_users_text_as_text(study, tables, cell, monkeypatch):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    result = study(JOB, LOG)
    shown = Shown(result)
    assert (shown.tags.count("table"), shown.tags.count("img")) == (tables, 1)
    assert cell in shown.texts and "i" not in shown.tags
    assert NAME in result.findings[0].message and result.findings[0].message in shown.texts
    assert result._repr_html_().startswith('<div class="tex2jax_ignore')


@pytest.mark.parametrize("study", [tune, doctor])
def test_without_matplotlib_each_log_has_its_tables(study, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    flow = Flow(name="a", **OPTIONS).union(Flow(name="b", **OPTIONS))
    shown = Shown(study(flow.sort(), {"a": LOG[:500], "b": LOG[:0]}))
    assert "img" not in shown.tags and shown.tags.count("table") >= 2
    assert {"In the log 'a'", "In the log 'b'"} <= set(shown.texts)


def test_a_flows_tuning_spells_its_delays_as_the_engine_does():
    flow = Flow(name="a", time="ts", arrival="arrival").sort()
    assert "a INTERVAL '" in repr(tune(flow, {"a": LOG[:2000]}, engine="flink-sql"))
