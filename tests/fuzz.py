"""Feeds the snapshot reader damaged snapshots: `python -m tests.fuzz --cases 100000 --seed 1`.

Damage that the checksum shows must be refused. Wrong contents under a valid checksum must be refused too, or else
give a stream that runs to its end with nothing worse than one of Floodmark's errors.
"""

import argparse
import faulthandler
import gc
import io
import random
import shutil
import struct
import tempfile
import zlib
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq

from engine import FloodmarkError, JoinStream, StateError
from engine._run.result_base import output_of
from engine._snapshot.container import Section, pack, unpack
from engine._write.manifest import Manifest
from tests.folders import JOB, make_log, write_files
from tests.stored.jobs import JOBS, JOINS, SAVED_AFTER, join_stream_of, snapshot_of, wide_log

WORDS = [0, 1, 2, 3, -1, 64, 255, 2**31 - 1, 2**31, 2**32, 2**62, 2**63 - 2, 2**63 - 1, -(2**63), 1 - 2**63]
WORDS += [0x7FF0 << 48, 0x7FF8 << 48]  # Infinity and NaN.
NUDGES = [1, -1, 1000, -1000, 4000, -10_000, 10_000, 60_000, -60_000]
ODD_JSON = [None, True, "", "ns", "s", "UTC", "Mars/Base", 1.5, [], [[]], 2**64, -(2**70)]
TAIL = 12


def other_word(word, rng):
    return rng.choice([rng.choice(WORDS), word + rng.choice(NUDGES), word ^ 1 << rng.randrange(64)])


def flipped(data, rng):
    data = bytearray(data)
    for bit in rng.sample(range(8 * len(data)), rng.choice([1, 1, 2, 9])):
        data[bit // 8] ^= 1 << bit % 8
    return bytes(data)


def truncated(data, rng):
    return data[: rng.randrange(len(data))]


def sealed(body):
    return body + struct.pack("<QI", len(body), zlib.crc32(body))


def with_other_words(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 3]) if len(data) >= 8 else 0):
        at = 8 * rng.randrange(len(data) // 8)
        struct.pack_into("<Q", data, at, other_word(struct.unpack_from("<q", data, at)[0], rng) % 2**64)
    return bytes(data)


def repacked(header, sections):
    file = io.BytesIO()
    pack(file, header, sections)
    return file.getvalue()


def wrong_bytes(data, rng):
    return sealed(rng.choice([flipped, truncated, with_other_words, with_other_words])(data[:-TAIL], rng))


def wrong_header(data, rng):
    _, header, sections = unpack(data)
    for _ in range(rng.choice([1, 1, 2])):
        log = (
            rng.choice([*header["logs"], header.get("later") or header])
            if isinstance(header.get("logs"), list) and header["logs"]
            else header
        )
        log = log if isinstance(log, dict) else header
        owner = rng.choice([header, log, log.get("time"), log.get("time"), log.get("counts"), log.get("times")])
        while isinstance(owner, dict) and isinstance(owner[name := rng.choice(list(owner))], dict) and owner[name]:
            owner = owner[name]
        if isinstance(owner, dict):
            is_number = type(owner[name]) is int and rng.random() < 0.9
            owner[name] = other_word(owner[name], rng) if is_number else rng.choice(ODD_JSON)
    return repacked(header, sections)


def wrong_values(data, rng):
    """Changes words of one of the buffers of one column, so that Arrow's framing stays whole."""
    batch = rng.choice([batch for section in unpack(data)[2] for batch in section.batches])
    buffers = [buffer for buffer in rng.choice(batch.columns).buffers() if buffer is not None and buffer.size]
    if not buffers:
        return data
    buffer = rng.choice(buffers)
    start = buffer.address - pa.py_buffer(data).address
    return sealed(data[:start] + with_other_words(buffer.to_pybytes(), rng) + data[start + buffer.size : -TAIL])


def wrong_rows(data, rng):
    """Repeats, drops and reorders rows, in all columns or in some."""
    _, header, sections = unpack(data)
    number = rng.choice([number for number, section in enumerate(sections) if any(map(len, section.batches))])
    schema, batch = sections[number].schema, rng.choice([each for each in sections[number].batches if len(each)])
    rows, whole = range(len(batch)), rng.random() < 0.5
    picks = pa.array(rng.choices(rows, k=rng.randrange(2 * len(rows)) if whole else len(rows)), pa.int64())
    columns = [column.take(picks) if whole or rng.random() < 0.2 else column for column in batch.columns]
    sections[number] = Section(schema, [pa.record_batch(columns, schema=schema)] * rng.choice([1, 1, 1, 2, 0]))
    return repacked(header, sections)


def run_on(stream, rest):
    with suppress(FloodmarkError):
        is_join = isinstance(stream, JoinStream)
        results = [stream.push(left=rest, right=rest) if is_join else stream.push(rest)]
        results.append(stream.advance(clock="1970-01-01T00:04:00"))
        stream.partitions.validate()
        stream.snapshot()
        for result in (*results, stream.finish()):
            output_of(result).validate()


def fuzz(cases, seed, before_each=lambda: None):
    """Gives how often each kind of damage was refused, and how often it was run."""
    log, outcomes = wide_log(), Counter()
    corpus = [(name, job, snapshot_of(job, log)) for name, job in JOBS.items()]
    corpus += [(name, join, join_stream_of(join, log).snapshot()) for name, join in JOINS.items()]
    gc.collect()
    allocated = pa.total_allocated_bytes()
    for case in range(cases):
        before_each()
        rng = random.Random(f"{seed} {case}")
        name, job, data = rng.choice(corpus)
        harm = rng.choice([truncated, flipped, *2 * [wrong_bytes, wrong_header, wrong_rows], *6 * [wrong_values]])
        try:
            try:
                stream = job.restore(harm(data, rng), threads=1)
            except StateError:
                outcomes[harm.__name__, "refused"] += 1
                continue
            assert harm not in (truncated, flipped), "damage went unnoticed"
            run_on(stream, log[SAVED_AFTER:])
            outcomes[harm.__name__, "ran"] += 1
        except Exception as error:
            error.add_note(f"Case {case} of seed {seed}: {harm.__name__} in {name}")
            raise
    stream = None
    gc.collect()
    assert pa.total_allocated_bytes() <= allocated, "Arrow buffers leaked"
    return outcomes


def wrong_table(table, rng):
    """Changes a block's numbers, or gives a page the blocks or the picks of another."""
    every = [page for pages in table.values() for page in pages]
    page, other = rng.choice(every), rng.choice(every)
    block, harm = rng.choice([*page["blocks"], *filter(None, [page["picks"]])]), rng.randrange(4)
    if harm == 0:
        at = rng.randrange(1, 4)
        block[at] = other_word(block[at], rng)
    else:
        name = rng.choice(list(page))
        page[name] = rng.choice(ODD_JSON) if harm == 1 else other[name] if harm == 2 else other["blocks"][0]


def wrong_block(table, folder, rng):
    """Changes a block's bytes, and its checksum to match."""
    page = rng.choice([page for pages in table.values() for page in pages])
    block = rng.choice([*page["blocks"], *filter(None, [page["picks"]])])
    name, start, size, _ = block
    data = (folder / name).read_bytes()
    changed = rng.choice([flipped, with_other_words])(data[start : start + size], rng)
    (folder / name).write_bytes(data[:start] + changed + data[start + size :])
    block[3] = zlib.crc32(changed)


def fuzz_pages(cases, seed, root, before_each=lambda: None):
    """The same for a checkpoint whose state is in pages, going on in memory or on disk."""
    log, outcomes = make_log(900, users=300), Counter()
    days = write_files(root / "logs", log, 3)
    jobs = [
        JOB.replace(window=window, aggregates={"all": "collect(user)"}) for window in ("tumbling(1h)", "session(1h)")
    ]
    with mock.patch.multiple("engine._snapshot.pages", LEAST_BYTES=1, GROUPS_IN_RANGE=512):
        for number, job in enumerate(jobs):
            pq.write_table(log[300:320], days[1])
            for day in days[:2]:
                job.write(day, root / f"{number}/out", checkpoint=root / f"{number}/saved", finish=False)
    for case in range(cases):
        before_each()
        rng, folder = random.Random(f"{seed} {case}"), root / "case"
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(root / str(number := rng.randrange(len(jobs))), folder)
        manifest = Manifest.read(path := folder / "saved/checkpoint.json")
        wrong_table(manifest.pages, rng) if rng.random() < 0.3 else wrong_block(manifest.pages, path.parent, rng)
        path.write_bytes(manifest.to_bytes())
        spill = rng.choice([{}, {}, {"memory_limit": 1, "spill": folder / "spill"}])
        try:
            jobs[number].write(days[2], folder / "out", checkpoint=path.parent, threads=1, **spill)
            outcomes["wrong_pages", "ran"] += 1
        except FloodmarkError:
            outcomes["wrong_pages", "refused"] += 1
        except Exception as error:
            error.add_note(f"Case {case} of seed {seed} in pages")
            raise
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    watch = partial(faulthandler.dump_traceback_later, 60, exit=True)
    counts = fuzz(arguments.cases, arguments.seed, watch)
    with tempfile.TemporaryDirectory() as root:
        counts += fuzz_pages(arguments.cases // 10, arguments.seed, Path(root), watch)
    faulthandler.cancel_dump_traceback_later()
    for (harm, outcome), count in sorted(counts.items()):
        print(f"{harm:14}{outcome:8}{count:8,}")
