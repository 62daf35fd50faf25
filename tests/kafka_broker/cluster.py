"""Fetches, starts and stops brokers, and manages their topics."""

import base64
import os
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
import zlib
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

import trustme
from confluent_kafka import KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, NewPartitions, NewTopic, OffsetSpec
from cryptography.hazmat.primitives import serialization as pem
from filelock import FileLock

POM = Path(__file__).with_name("pom.xml")
USER, PASSWORD = "floodmark", "hush-hush"
# A broker of the tests lives for minutes, so Java's optimising compiler would cost more than it saves.
SPARING = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData")
LISTENERS = {"PLAIN": "PLAINTEXT", "RELAYED": "PLAINTEXT", "TLS": "SSL", "SCRAM": "SASL_SSL", "CONTROLLER": "PLAINTEXT"}


def wait_for(condition, what, seconds=90):
    """Return the first true value of `condition()`. An error of the client counts as false."""
    deadline, failure = time.monotonic() + seconds, None
    while time.monotonic() < deadline:
        try:
            if value := condition():
                return value
        except KafkaException as error:
            failure = error
        time.sleep(0.05)
    raise TimeoutError(f"Gave up waiting until {what}.") from failure


def jars():
    """Return the folder of the broker's jars, which Maven fills on first use."""
    folder = Path(__file__).parents[2] / "build" / f"kafka-{zlib.crc32(POM.read_bytes()):08x}"
    folder.parent.mkdir(exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            if not (shutil.which("java") and shutil.which("mvn")):
                raise RuntimeError("The Kafka broker needs `java` (17 or later) and `mvn` on the PATH.")
            goal, draft = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies", f"{folder}.draft"
            command = ["mvn", "-B", "-q", "-f", POM, goal, "-DincludeScope=runtime", f"-DoutputDirectory={draft}"]
            subprocess.run(command, check=True, env={"MAVEN_OPTS": " ".join(SPARING)} | os.environ)
            os.rename(draft, folder)
    return folder


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Brokers:
    """Running brokers. A method that changes a topic returns once the change shows to clients."""

    def __init__(self, servers):
        self.servers = servers

    @cached_property
    def admin(self):
        return AdminClient({"bootstrap.servers": self.servers, "log_level": 0, "reconnect.backoff.max.ms": 200})

    def create_topic(self, name=None, partitions=1, config=None, replicas=1):
        """Create a topic that takes and keeps messages whatever their timestamps, and return its name."""
        name = name or f"floodmark-{uuid.uuid4().hex[:12]}"
        timeless = {"retention.ms": "-1", "message.timestamp.after.max.ms": str(2**63 - 1)}
        topic = NewTopic(name, partitions, replicas, config=timeless | (config or {}))
        self.admin.create_topics([topic])[name].result()
        wait_for(lambda: len(self.end_offsets(name)) == partitions, f"{name} has leaders")
        return name

    def delete_topic(self, name):
        self.admin.delete_topics([name])[name].result()
        wait_for(lambda: name not in self.admin.list_topics(timeout=5).topics, f"{name} is gone")

    def add_partitions(self, name, total):
        self.admin.create_partitions([NewPartitions(name, total)])[name].result()
        wait_for(lambda: len(self.end_offsets(name)) == total, f"{name} has leaders")

    def delete_records(self, name, partition, before):
        """Remove the offsets below `before`, as retention does."""
        for answer in self.admin.delete_records([TopicPartition(name, partition, before)]).values():
            answer.result()

    def end_offsets(self, name):
        """Return each partition's high watermark."""
        topic = self.admin.list_topics(timeout=5).topics.get(name)
        asked = {TopicPartition(name, number): OffsetSpec.latest() for number in topic.partitions} if topic else {}
        answers = self.admin.list_offsets(asked, request_timeout=5) if asked else {}
        return {place.partition: answer.result().offset for place, answer in answers.items()}


class Cluster(Brokers):
    """Brokers that this process runs, numbered from 0. Each is also a controller.

    Each has a listener without security (`servers`), one that wants a client's certificate (`tls`), one that wants a
    password (`scram`), and one that tells clients to connect to `relay_port`, where a test may run a relay.
    """

    def __init__(self, folder, size, settings, java_options):
        self.folder, self._size, self._processes = folder, size, {}
        self._ports = [dict(zip([*LISTENERS, "relay"], free_ports(6), strict=True)) for _ in range(size)]
        super().__init__(self.addresses("PLAIN"))
        self._java = ["java", *java_options, "-Xmx512m", "-cp", f"{jars()}/*"]
        self._java.append("-Dorg.slf4j.simpleLogger.defaultLogLevel=warn")
        self.relay_port, self.relayed_port = self._ports[0]["relay"], self._ports[0]["RELAYED"]
        self._make_certificates()
        cluster_id = base64.b64encode(uuid.uuid4().bytes, b"ab").decode().rstrip("=")
        for node in range(size):
            path = folder / f"{node}.properties"
            path.write_text("".join(f"{key}={value}\n" for key, value in (self._settings(node) | settings).items()))
            login = f"SCRAM-SHA-512=[name={USER},password={PASSWORD}]"
            command = ["kafka.tools.StorageTool", "format", "-t", cluster_id, "-c", path, "--add-scram", login]
            subprocess.run([*self._java, *command], check=True, stdout=subprocess.DEVNULL)

    def addresses(self, listener):
        return ",".join(f"127.0.0.1:{ports[listener]}" for ports in self._ports)

    @property
    def tls(self):
        """The servers and librdkafka's settings for a client that shows a certificate."""
        own = str(self.folder / "client.pem")
        settings = {"security.protocol": "SSL", "ssl.ca.location": str(self.folder / "ca.pem")}
        return self.addresses("TLS"), settings | {"ssl.certificate.location": own, "ssl.key.location": own}

    @property
    def scram(self):
        """The servers and librdkafka's settings for a client that logs in with SCRAM over TLS."""
        settings = {"security.protocol": "SASL_SSL", "ssl.ca.location": str(self.folder / "ca.pem")}
        login = {"sasl.mechanism": "SCRAM-SHA-512", "sasl.username": USER, "sasl.password": PASSWORD}
        return self.addresses("SCRAM"), settings | login

    def _make_certificates(self):
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.folder / "ca.pem")
        authority.issue_cert("client.example").private_key_and_cert_chain_pem.write_to_path(self.folder / "client.pem")
        own = authority.issue_cert("127.0.0.1")
        key = pem.load_pem_private_key(own.private_key_pem.bytes(), None)
        pkcs8 = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())  # Java reads no other.
        (self.folder / "broker.pem").write_bytes(pkcs8 + own.cert_chain_pems[0].bytes())

    def _settings(self, node):
        ports, copies = self._ports[node], min(self._size, 3)
        advertised = {name: ports["relay" if name == "RELAYED" else name] for name in LISTENERS}
        scram = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
        return {
            "node.id": node,
            "process.roles": "broker,controller",
            "log.dirs": self.folder / f"data-{node}",
            "listeners": ",".join(f"{name}://127.0.0.1:{ports[name]}" for name in LISTENERS),
            "advertised.listeners": ",".join(f"{name}://127.0.0.1:{port}" for name, port in advertised.items()),
            "listener.security.protocol.map": ",".join(f"{name}:{kind}" for name, kind in LISTENERS.items()),
            "inter.broker.listener.name": "PLAIN",
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": ",".join(
                f"{number}@127.0.0.1:{each['CONTROLLER']}" for number, each in enumerate(self._ports)
            ),
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": self.folder / "broker.pem",
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self.folder / "ca.pem",
            "listener.name.tls.ssl.client.auth": "required",
            "sasl.enabled.mechanisms": "SCRAM-SHA-512",
            "listener.name.scram.scram-sha-512.sasl.jaas.config": scram,
            "auto.create.topics.enable": "false",
            "offsets.topic.num.partitions": 1,
            "offsets.topic.replication.factor": copies,
            "transaction.state.log.num.partitions": 1,
            "transaction.state.log.replication.factor": copies,
            "transaction.state.log.min.isr": copies // 2 + 1,
            "group.initial.rebalance.delay.ms": 0,
            "num.network.threads": 1,
            "num.io.threads": 2,
            # The tests wait for compaction, for retention, and for a killed broker to be allowed back.
            "log.cleaner.backoff.ms": 200,
            "log.cleaner.dedupe.buffer.size": 4 << 20,
            "log.initial.task.delay.ms": 0,
            "log.retention.check.interval.ms": 500,
            "broker.heartbeat.interval.ms": 500,
            "broker.session.timeout.ms": 4000,
        }

    def start(self, *nodes):
        """Start these brokers, or all that are stopped, and wait until they answer."""
        for node in nodes or set(range(self._size)) - self._processes.keys():
            with (self.folder / f"{node}.log").open("a") as log:
                command = [*self._java, "kafka.Kafka", self.folder / f"{node}.properties"]
                self._processes[node] = subprocess.Popen(command, stdout=log, stderr=log)
        wait_for(self._is_up, "the brokers answer", 300)

    def _is_up(self):
        for node, process in self._processes.items():
            if process.poll() is not None:
                raise RuntimeError(f"Broker {node} has ended:\n{(self.folder / f'{node}.log').read_text()[-4000:]}")
        return self.admin.list_topics(timeout=1).brokers.keys() >= self._processes.keys()

    def stop(self, *nodes, kill=False):
        """Stop these brokers, or all, with SIGTERM or with SIGKILL. Their data stays."""
        processes = [self._processes.pop(node) for node in nodes or list(self._processes)]
        for process in processes:
            process.kill() if kill else process.terminate()
        for process in processes:
            process.wait()


@contextmanager
def running_cluster(size=1, settings=None, java_options=SPARING):
    with tempfile.TemporaryDirectory(prefix="floodmark-kafka-") as folder:
        cluster = Cluster(Path(folder), size, settings or {}, java_options)
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop(kill=True)
