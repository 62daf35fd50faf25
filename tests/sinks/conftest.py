import os

import pytest

from engine._write import delivery
from tests.sinks.servers import S3Server, postgres_programs, running_postgres
from tests.sinks.targets import DeltaTarget, IcebergTarget, KafkaTarget, ParquetTarget, PostgresTarget

KAFKA = pytest.param("kafka", marks=pytest.mark.kafka)
_IN_FOLDERS = {"parquet": ParquetTarget, "delta": DeltaTarget, "iceberg": IcebergTarget}


@pytest.fixture(autouse=True)
def quick(tmp_path, monkeypatch):
    """Each test has a working directory of its own, and waits neither for the disk nor between attempts."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(delivery, "FIRST_WAIT", 0.001)


@pytest.fixture(scope="session")
def postgres():
    if postgres_programs() is None:
        pytest.skip("needs PostgreSQL's initdb")
    with running_postgres() as server:
        yield server


@pytest.fixture(scope="session")
def s3():
    server = S3Server()
    yield server
    server.server.shutdown()


@pytest.fixture(params=[*_IN_FOLDERS, "postgres", KAFKA])
def kind(request):
    return request.param


@pytest.fixture
def new_target(request, kind, tmp_path):
    if kind == "postgres":
        return lambda: PostgresTarget(request.getfixturevalue("postgres").dsn)
    if kind == "kafka":
        return lambda: KafkaTarget(request.getfixturevalue("broker").servers)
    return lambda: _IN_FOLDERS[kind](tmp_path)


@pytest.fixture
def target(new_target):
    return new_target()
