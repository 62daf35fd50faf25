"""No password or secret option is shown or stored.

Only addresses on loopback are opened. The others have a scheme that no file system knows.
"""

import logging
import threading
import traceback
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import fs

from engine import Files, FloodmarkError, Job, Join, Kafka, Lookup, Side
from engine._cli.topics import topic_of
from engine._sources.kafka.description import without_secrets
from engine._sources.kafka.formats.registry import Registry
from engine._spec.redaction import redacted, split_uri

WORDS = ["Zebra7", "quokka", "90817", "XYLO"]
passwords = st.lists(st.tuples(st.sampled_from(WORDS), st.sampled_from(["", *"/?@#:=&%+, ", "%2F"])), min_size=1).map(
    lambda parts: "p" + "".join(word + mark for word, mark in parts[:4])
)
tokens = passwords.map(lambda text: text.replace("&", ""))
uris = st.one_of(
    st.builds("nowhere://key:{}@bucket/logs{}".format, passwords, st.sampled_from(["", "?region=eu", "/*.csv"])),
    st.builds("nowhere://bucket/logs?{}sig={}".format, st.sampled_from(["", "region=eu&"]), tokens),
    st.builds("nowhere://key:{}@bucket:9000/logs?token={}".format, passwords, tokens),
    st.builds("nowhere://bucket/logs?endpoint_override=http://me:{}@127.0.0.1:9".format, tokens),
)
JOB = Job(time="ts", time_unit="s", window="tumbling(1s)")


def assert_no_secret(text):
    assert [word for word in WORDS if word.lower() in text.lower()] == [], text


def failure_of(call):
    """The error as a log would have it, with its causes."""
    with pytest.raises(FloodmarkError) as caught:
        call()
    return "".join(traceback.format_exception(caught.value))


@given(uris, st.sampled_from([str, Path, lambda uri: [uri, "other.csv"], Files]))
def test_no_description_shows_a_secret(uri, as_source):
    source, side = as_source(uri), Side(time="ts", lookup={"k": as_source(uri)})
    job = JOB.replace(lookup={"k": source})
    for each in (Lookup(source), Files(uri), job, job.lookup, side, Join(side, side, "asof()")):
        assert_no_secret(f"{each!r} {each} {getattr(each, '_repr_html_', str)()}")


@settings(max_examples=settings().max_examples // 2)
@given(uris, st.sampled_from([str, Path]))
def test_no_error_shows_a_secret(uri, as_source):
    source = as_source(uri)
    assert_no_secret(failure_of(lambda: JOB.run(source)))
    assert_no_secret(failure_of(lambda: JOB.replace(lookup={"k": source}).run({"ts": [1], "k": [1]})))
    assert_no_secret(failure_of(lambda: JOB.replace(lookup=source)))
    assert_no_secret(failure_of(lambda: JOB.write({"ts": [1]}, uri)))
    assert_no_secret(failure_of(lambda: topic_of([uri.replace("nowhere", "kafka")], {})))


@pytest.mark.parametrize(
    ("uri", "name", "shown"),
    [
        ("s3://KEY:a/b?c@d@bucket/logs?region=eu", "s3://bucket/logs", "s3://***@bucket/logs?region=eu"),
        ("s3://bucket/a@b.csv", "s3://bucket/a@b.csv", "s3://bucket/a@b.csv"),
        ("abfs://box@account/logs?sig=abc", "abfs://box@account/logs", "abfs://box@account/logs?***"),
        ("hdfs://host:8020/logs?user=me@realm", "hdfs://host:8020/logs", "hdfs://host:8020/logs?***"),
    ],
)
def test_what_is_no_secret_stays(uri, name, shown):
    assert (split_uri(uri).name, redacted(uri), "".join(split_uri(uri))) == (name, shown, uri)


@pytest.mark.parametrize("text", ["logs/a?.csv", "C:/logs/a:b@c", "2025-01-01T10:00:00", "a if b else 'c:d@e'"])
def test_other_text_stays_as_it_is(text):
    assert redacted(text) == text


@pytest.mark.parametrize("uri", ["nowhere://key:Zebra7@XYLO@bucket/logs", "nowhere://bucket/logs?sig=Zebra7@quokka"])
def test_no_checkpoint_or_output_holds_a_secret(uri, tmp_path, monkeypatch):
    """A local folder stands in for the object store. The late row puts the file's name into the output."""
    (tmp_path / "bucket" / "logs").mkdir(parents=True)
    (tmp_path / "bucket" / "logs" / "log.csv").write_text("ts,k\n9,1\n1,1\n")
    store = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    opener = SimpleNamespace(from_uri=lambda _: (store, "bucket/logs"))
    monkeypatch.setattr("engine._sources.listing.fs", SimpleNamespace(**vars(fs) | {"FileSystem": opener}))
    JOB.replace(watermark="monotonic()").write(uri, tmp_path / "out", checkpoint=tmp_path / "saved", finish=False)
    assert pq.read_table(tmp_path / "out" / "late")["_file"].to_pylist() == ["nowhere://bucket/logs/log.csv"]
    assert_no_secret("".join(path.read_bytes().decode("latin-1") for path in tmp_path.rglob("*") if path.is_file()))


@pytest.fixture(scope="module")
def registry():
    """A registry on loopback that refuses everyone, and notes who asked."""
    asked = []

    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.headers["Authorization"])
            self.send_response(401)
            self.end_headers()
            self.wfile.write(b'{"error_code": 401, "message": "Unauthorized"}')

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", asked
        server.shutdown()


@settings(max_examples=settings().max_examples // 5)
@given(password=passwords.filter(lambda text: "%" not in text), scheme=st.sampled_from(["http://", ""]))
def test_a_registrys_password_is_sent_and_not_shown(registry, caplog, password, scheme):
    place, asked = registry
    # Were the password taken for a part of the path, the user's name would be the host, so that is loopback too.
    config = {"schema.registry.url": f"{scheme}127.0.0.1:{password}@{place}"}
    kafka = Kafka("127.0.0.1:9", "topic", format="avro", config=config)
    with caplog.at_level(logging.DEBUG):
        failure = failure_of(lambda: Registry(kafka).schema(bytes(5)))
    assert_no_secret(f"{kafka!r} {failure} {caplog.text}")
    if scheme:
        assert asked.pop() == f"Basic {b64encode(f'127.0.0.1:{password}'.encode()).decode()}"


@given(passwords, st.sampled_from(["schema.registry.url", "schema.registry.proxy"]), st.data())
def test_a_library_may_quote_any_part_of_an_address(password, setting, data):
    kafka = Kafka("127.0.0.1:9", "topic", config={setting: f"me:{password}@host"})
    part = f"me:{password}@host".split(data.draw(st.sampled_from(":/?@#,")))
    assert_no_secret(without_secrets(f"Invalid port: {data.draw(st.sampled_from(part))!r}", kafka))
