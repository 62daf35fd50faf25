"""Keys get ids that last from batch to batch, in bounded memory, and results never depend on them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from engine import Files, Job, _core
from engine._sources.contract import Needs
from engine._sources.files import interners
from engine._sources.files.source import FileSource


def keys_of(numbers):
    """Keys of many lengths, of which some differ only in their middle."""
    texts = pa.array(numbers).cast(pa.string())
    padding = pc.binary_repeat("-", pa.array(numbers % 5 * 6))
    return pc.binary_join_element_wise(padding, texts, padding, "")


def write(folder, table, rows, **options):
    for start in range(0, len(table), rows):
        pq.write_table(table.slice(start, rows), folder / f"{start}.parquet", **options)


def pieces_of(folder, batch_rows):
    needs = Needs(("key",), labels=frozenset(["key"]), batch_rows=batch_rows)
    return FileSource(Files(str(folder)), needs).joined_pieces()


def arrays_of(piece):
    return [chunk.batch["key"] for chunk in piece.chunks()]


def decoded(arrays, type):
    return pa.concat_arrays([array.cast(type) for array in arrays])


@pytest.mark.parametrize("type", [pa.string(), pa.large_binary()])
@pytest.mark.parametrize("use_dictionary", [False, True])
def test_threads_agree_on_every_id(tmp_path, monkeypatch, type, use_dictionary):
    monkeypatch.setattr("engine._sources.files.parquet.BATCH_ROWS", 5000)
    numbers = np.random.default_rng(0).integers(0, 20_000, 100_000)
    keys = keys_of(numbers).cast(type)
    write(tmp_path, pa.table({"key": keys}), 2000, use_dictionary=use_dictionary)
    with ThreadPoolExecutor(4) as pool:
        arrays = [array for each in pool.map(arrays_of, pieces_of(tmp_path, 1500)) for array in each]
    assert decoded(arrays, type).equals(keys)
    ids = np.concatenate([array.indices for array in arrays])
    assert ids.max() + 1 == len(np.unique(ids)) == len(np.unique(numbers))


@pytest.mark.parametrize("limit", ["MOST_KEYS", "MOST_BYTES"])
@pytest.mark.parametrize("repeats", [1, 8])
def test_keys_that_do_not_come_back_are_forgotten(tmp_path, monkeypatch, limit, repeats):
    monkeypatch.setattr(interners, limit, 1000 if limit == "MOST_KEYS" else 30_000)
    keys = keys_of(np.arange(100_000) // repeats)
    write(tmp_path, pa.table({"key": keys}), 50_000, use_dictionary=False)
    arrays = [array for piece in pieces_of(tmp_path, 500) for array in arrays_of(piece)]
    assert decoded(arrays, pa.string()).equals(keys)
    sizes = [len(array.dictionary) for array in arrays if isinstance(array, pa.DictionaryArray)]
    assert max(sizes) <= 1600
    assert len(sizes) == len(arrays) if repeats > 1 else len(sizes) < len(arrays) / 10


def test_interned_keys_fall_into_the_key_groups_of_their_values(tmp_path):
    keys = keys_of(np.arange(3000) % 1000).take(pa.array(np.arange(3000), mask=np.arange(3000) % 9 == 0))
    write(tmp_path, pa.table({"key": keys}), 3000)
    ((interned,),) = map(arrays_of, pieces_of(tmp_path, 3000))
    times = pa.array(np.arange(2995))
    ours, expected = (_core.key_groups(_core.Batch(times, [each[5:]])) for each in (interned, keys))
    assert ours.tolist() == expected.tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"window": "tumbling(10s)"},
        {"window": "tumbling(100ms)", "where": "amount > 100"},
        {"window": "sliding(16s, 2s)", "allowed_lateness": "3s", "emit": "updates"},
        {"window": "tumbling(10s)", "arrival": "seen", "early": "3s", "emit": "changelog", "allowed_lateness": "2s"},
        {"window": "session(1s)"},
    ],
)
@pytest.mark.parametrize(("most_keys", "threads"), [(1 << 17, 1), (2500, 1), (2500, 2)])
def test_windows_are_those_of_plain_keys(tmp_path, monkeypatch, options, most_keys, threads):
    monkeypatch.setattr(interners, "MOST_KEYS", most_keys)
    monkeypatch.setattr(interners, "_LEAST_ROWS_PER_KEY", 0)
    monkeypatch.setattr("engine._sources.files.parquet.BATCH_ROWS", 3000)
    rng, rows = np.random.default_rng(0), 40_000
    numbers, seen = (6000 * rng.random(rows) ** 2).astype(int), np.arange(rows)
    log = pa.table(
        {
            "ts": pa.array(seen - rng.lognormal(5, 1.5, rows).astype(int), pa.timestamp("ms")),
            "seen": pa.array(seen, pa.timestamp("ms")),
            "key": keys_of(numbers).take(pa.array(np.arange(rows), mask=rng.random(rows) < 0.02)),
            "amount": rng.integers(0, 1000, rows),
        }
    )
    write(tmp_path, log, 1000)
    job = Job(time="ts", key="key", watermark="bounded(1s)", aggregates={"total": "sum(amount)"}, **options)
    ours, expected = job.run(tmp_path, threads=threads), job.run(log, threads=1)
    order = [(name, "ascending") for name in ("key", "window_start", "window_end")]
    assert ours.windows.sort_by(order).equals(expected.windows.sort_by(order))
    assert ours.late.drop_columns("_file").equals(expected.late)


@pytest.mark.parametrize(
    "options",
    [
        {"columns": {"loud": pc.utf8_upper(pc.field("key"))}, "key": ["key", "loud"]},
        {"columns": {"short": "upper(key)"}, "key": ["key", "short"], "where": "key != 'k3'"},
        {"key": "key", "where": pc.utf8_length(pc.field("key")) > 2},
        {"key": "key", "aggregates": {"last": "max(key)", "n": "count_distinct(other)"}},
        {"key": "key", "dedupe": "other", "dedupe_for": "1s"},
        {"key": "key.name", "lookup": {"key": pa.table({"key": ["k1", "k20"], "name": ["a", "b"]})}},
        {"key": "key", "partition": "other", "watermark": "monotonic()"},
        {"key": "key", "watermark_per": "key"},
    ],
)
def test_every_use_of_an_interned_column(tmp_path, options):
    rng, rows = np.random.default_rng(0), 400
    key, other = (pa.array(np.char.add(name, rng.integers(0, 30, rows).astype(str))) for name in "ko")
    times = pa.array(np.arange(rows) * 100 - rng.integers(0, 9000, rows), pa.timestamp("ms"))
    write(tmp_path, log := pa.table({"ts": times, "key": key, "other": other}), 25)
    job = Job(**{"time": "ts", "window": "tumbling(5s)", "watermark": "bounded(1s)", **options})
    ours, expected = job.run(tmp_path), job.run(log)
    assert len(expected.windows) > 10
    assert ours.windows.equals(expected.windows)
    assert ours.late.drop_columns("_file").equals(expected.late)
