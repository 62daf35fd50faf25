"""`floodmark join` offers each side's options both for the two sides together and for one alone."""

import pytest
from typer.testing import CliRunner

from engine._cli import app


@pytest.fixture
def join(tmp_path):
    (tmp_path / "left.csv").write_text("ts,order,id\n1,7,a\n2,7,a\n")
    (tmp_path / "right.csv").write_text("ts,order,id\n3,7,b\n4,7,b\n5,7,b\n")
    logs = [str(tmp_path / name) for name in ("left.csv", "right.csv")]
    shared = ["--time", "ts", "--time-unit", "s", "--key", "order", "--match", "interval(0s, 1m)"]
    return lambda flags: CliRunner().invoke(app, ["join", *logs, *shared, *flags.split()], catch_exceptions=False)


@pytest.mark.parametrize(
    ("flags", "pairs", "duplicates"),
    [
        ("", 6, []),
        ("--dedupe id --dedupe-for 1m", 1, ["1 duplicate", "2 duplicates"]),
        ("--left-dedupe id --left-dedupe-for 1m", 3, ["1 duplicate"]),
        ("--right-dedupe id --right-dedupe-for 1m", 2, ["2 duplicates"]),
    ],
)
def test_each_side_can_drop_duplicates(join, flags, pairs, duplicates):
    result = join(flags)
    assert result.exit_code == 0, result.stderr
    assert len(result.stdout.splitlines()) == 1 + pairs
    assert [each for each in ("1 duplicate", "2 duplicates") if f"({each})" in result.stderr] == duplicates


def test_dedupe_needs_a_duration(join):
    result = join("--left-dedupe id")
    assert result.exit_code == 2
    assert "dedupe_for" in result.stderr


def test_the_doctor_accepts_a_side_with_dedupe(join):
    result = join("--dedupe id --dedupe-for 1m --doctor")
    assert result.exit_code == 0, result.stderr
    assert "holds the output back" in result.stdout
