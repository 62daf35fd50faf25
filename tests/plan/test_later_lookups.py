"""The options `lookup` and `dedupe` in a stage of `then`."""

import pickle
import random

import pyarrow as pa
import pytest

import engine as fm
from engine._plan.plan import Plan

SHOPS = pa.table({"shop": [1, 2, 3], "region": ["north", "south", "north"], "rate": [2, 3, 5]})
MINUTES = fm.Job(time="t", time_unit="s", window="tumbling(1m)", key="shop", aggregates={"total": "sum(amount)"})


def sales(count=400):
    chance = random.Random(1)
    rows = ({"t": 30 * n, "shop": chance.randint(1, 4), "amount": chance.randint(1, 9)} for n in range(count))
    return pa.Table.from_pylist(list(rows))


def by_region(shops):
    aggregates = {"worth": "sum(total * shop.rate)"}
    return MINUTES.then(window="tumbling(1h)", lookup={"shop": shops}, key="shop.region", aggregates=aggregates)


def rows_of(table):
    return sorted(table.to_pylist(), key=str)


def test_a_later_lookup_gives_what_a_lookup_in_the_first_stage_gives():
    direct = MINUTES.replace(
        window="tumbling(1h)",
        lookup={"shop": SHOPS},
        key="shop.region",
        aggregates={"worth": "sum(amount * shop.rate)"},
    )
    assert rows_of(by_region(SHOPS).run(sales()).windows) == rows_of(direct.run(sales()).windows)


def test_the_table_travels_with_the_planned_job(tmp_path):
    (path := tmp_path / "shops.csv").write_text("shop,region,rate\n1,north,2\n2,south,3\n3,north,5\n")
    planned = pickle.dumps(Plan(by_region(path), sales().schema).job)
    path.unlink()
    assert rows_of(pickle.loads(planned).run(sales()).windows) == rows_of(by_region(SHOPS).run(sales()).windows)


def test_a_snapshot_goes_on_unless_a_looked_up_type_has_changed():
    stream = by_region(SHOPS).start()
    stream.push(sales()[:150])
    saved = stream.snapshot()
    stream = by_region(SHOPS).restore(saved)
    windows = pa.concat_tables([stream.push(sales()[150:]).windows, stream.finish().windows])
    assert rows_of(windows) == rows_of(by_region(SHOPS).run(sales()).windows)
    with pytest.raises(fm.StateError, match=r"'shop\.rate' had the type int64"):
        by_region(SHOPS.set_column(2, "rate", pa.array([2.5, 3, 5]))).restore(saved)


def test_jobs_with_different_later_tables_differ():
    assert by_region(SHOPS) == by_region(SHOPS)
    assert by_region(SHOPS) != by_region(SHOPS[:2])


def test_a_guessed_key_matches_as_it_does_in_the_first_stage(tmp_path):
    (log := tmp_path / "log.csv").write_text("t,shop,amount\n0,7,1\n")
    (shops := tmp_path / "shops.csv").write_text("shop,region,rate\n007,north,2\n7,south,3\n")
    assert by_region(shops).run(log).windows["shop.region"].to_pylist() == ["south"]


@pytest.mark.parametrize("options", [{"lookup": {"shp": SHOPS}}, {"dedupe": "shp"}])
def test_an_unknown_column_is_refused_when_the_job_is_built(options):
    with pytest.raises(fm.JobError, match="'shp' is none of them"):
        MINUTES.then(window="tumbling(1h)", **options)


def test_a_later_dedupe_is_planned():
    plan = Plan(MINUTES.then(window="tumbling(1h)", dedupe="shop", dedupe_for="5m"), sales().schema)
    assert len(plan.next.dedupe_lanes) == 1
    assert plan.next.timing.dedupe_span() * plan.next.timing.tick == 300 * 10**9
