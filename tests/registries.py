"""A schema registry on loopback, which serves the part of Confluent's REST API that serializers and readers use."""

import base64
import io
import json
import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import fastavro


class Registry(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.schemas, self.subjects, self.failing, self.asked = [], {}, set(), []
        self.knows_guids = True
        self.config = {"schema.registry.url": f"http://me:hush@127.0.0.1:{self.server_port}"}
        self.config["schema.registry.max.retries"] = "0"

    def add(self, schema, subject=None, kind="AVRO", references=None):
        """Register JSON, text or a FileDescriptorProto, and return the frame that names it by its id.

        `references` maps names to subjects, of which the first version is meant.
        """
        if hasattr(schema, "SerializeToString"):
            schema = base64.b64encode(schema.SerializeToString()).decode()
        listed = [{"name": name, "subject": each, "version": 1} for name, each in (references or {}).items()]
        body = {"schema": schema if isinstance(schema, str) else json.dumps(schema), "references": listed}
        return self.register(body if kind == "AVRO" else body | {"schemaType": kind}, subject)

    def register(self, body, subject):
        number = len(self.schemas) + 1
        self.schemas.append(body | {"id": number, "guid": str(uuid.UUID(int=number))})
        self.subjects.setdefault(subject, []).append(self.schemas[-1])
        return b"\0" + number.to_bytes(4)

    def answer(self, path):
        match path.strip("/").split("/"):
            case _ if any(part in path for part in self.failing):
                return 503, {"error_code": 50003, "message": "The request could not be forwarded."}
            case ["schemas", kind, name] if int(name) >= 2**31 if kind == "ids" else not self.knows_guids:
                return 404, {"error_code": 404, "message": "HTTP 404 Not Found"}
            case ["schemas", "ids" | "guids" as kind, name]:
                found = [each for each in self.schemas if str(each[kind[:-1]]) == name]
                return (200, found[0]) if found else (404, {"error_code": 40403, "message": "No such schema."})
            case ["subjects", subject, "versions", version] if (subject := unquote(subject)) in self.subjects:
                versions = self.subjects[subject]
                number = len(versions) if version == "latest" else int(version)
                return 200, versions[number - 1] | {"subject": subject, "version": number}
        return 404, {"error_code": 40401, "message": "No such subject."}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        address = urlsplit(self.path)
        self.server.asked.append((address.path, parse_qs(address.query)))
        self._reply(*self.server.answer(address.path))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.register(body, unquote(urlsplit(self.path).path.split("/")[2]))
        self._reply(200, self.server.schemas[-1])

    def _reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@contextmanager
def running_registry():
    with Registry() as registry:
        threading.Thread(target=registry.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield registry
        finally:
            registry.shutdown()


def record(name="Event", **fields):
    """Return an Avro record. Each field is a type, or a pair of its type and its other attributes."""
    pairs = {name: each if isinstance(each, tuple) else (each, {}) for name, each in fields.items()}
    listed = [{"name": name, "type": type, **more} for name, (type, more) in pairs.items()]
    return {"type": "record", "name": name, "fields": listed}


def avro(schema, value):
    fastavro.schemaless_writer(payload := io.BytesIO(), schema, value)
    return payload.getvalue()
