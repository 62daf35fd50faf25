"""PostgreSQL and an S3 server on loopback, and a relay that cuts a connection at a chosen point."""

import glob
import logging
import os
import select
import shutil
import socket
import subprocess
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

SECRET = "not-to-be-shown"


def postgres_programs():
    """Return the folder of `initdb` and `pg_ctl`, which Debian keeps off the PATH, or None if there is none."""
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    return found and Path(found).resolve().parent


class PostgresServer:
    def __init__(self, folder):
        self._data, self._user = folder / "data", "postgres" if os.geteuid() == 0 else None  # It refuses to be root.
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.dsn = self.dsn_at(self.port)
        (folder / "password").write_text(SECRET)
        if self._user:
            shutil.chown(folder, self._user)
        login = "-U", "tester", "-A", "scram-sha-256", "--pwfile", folder / "password"
        self._run("initdb", *login, "-E", "UTF8", "--no-locale", "--no-sync")
        with (self._data / "postgresql.conf").open("a") as file:
            file.write(f"port = {self.port}\nlisten_addresses = '127.0.0.1'\nunix_socket_directories = ''\n")

    @staticmethod
    def dsn_at(port):
        return f"postgresql://tester:{SECRET}@127.0.0.1:{port}/postgres?sslmode=disable&gssencmode=disable"

    def _run(self, program, *arguments):
        command = [postgres_programs() / program, "-D", self._data, *arguments]
        subprocess.run(command, check=True, user=self._user, cwd="/", stdout=subprocess.DEVNULL)

    def start(self):
        self._run("pg_ctl", "start", "-l", self._data / "log")

    def stop(self, kill=True):
        """With `kill`, every process quits at once, and the next start recovers from the log."""
        self._run("pg_ctl", "stop", "-m", "immediate" if kill else "fast")


@contextmanager
def running_postgres():
    with tempfile.TemporaryDirectory(prefix="floodmark-postgres-") as folder:
        server = PostgresServer(Path(folder))
        server.start()
        try:
            yield server
        finally:
            server.stop()


class S3Server:
    """moto's S3, with the bucket `lake`. It does what a request asks, and answers with an error if `loses(method)`."""

    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app
        from pyarrow import fs
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._app, self.loses = create_backend_app("s3"), lambda method: False
        self.server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        threading.Thread(target=self.server.serve_forever, args=[0.02], daemon=True).start()
        self._address = f"127.0.0.1:{self.server.server_port}"
        self.filesystem, _ = fs.FileSystem.from_uri(self.uri("") + "&allow_bucket_creation=true")
        self.filesystem.create_dir("lake")

    def uri(self, folder):
        return f"s3://me:{SECRET}@lake/{folder}?region=us-east-1&scheme=http&endpoint_override={self._address}"

    def _serve(self, request, start_response):
        if not self.loses(request["REQUEST_METHOD"]):
            return self._app(request, start_response)
        list(self._app(request, lambda *response: None))
        start_response("500 Internal Server Error", [("Content-Length", "0")])
        return []


@contextmanager
def cutting_relay(port, cuts):
    """Yield a port that leads to `port`. It drops a server's answer, and the connection, whenever `cuts()` is true."""

    def relay(client):
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", port)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                source = select.select([client, server], [], [])[0][0]
                if not (data := source.recv(1 << 16)) or (source is server and cuts()):
                    return
                (server if source is client else client).sendall(data)

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=relay, args=[listener.accept()[0]], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)
