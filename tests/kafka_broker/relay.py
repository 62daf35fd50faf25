"""A link of limited speed between clients and a broker on loopback."""

import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress


class _Relay(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    sent = 0
    """The bytes that have gone to clients."""


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.target)) as broker, suppress(OSError):
            threading.Thread(target=self._send_requests, args=(broker,), daemon=True).start()
            while data := broker.recv(1 << 16):
                with self.server.link:  # All connections share the link.
                    time.sleep(len(data) / self.server.speed)
                    self.server.sent += len(data)
                self.request.sendall(data)

    def _send_requests(self, broker):
        with suppress(OSError):
            while data := self.request.recv(1 << 16):
                broker.sendall(data)
            broker.shutdown(socket.SHUT_RDWR)


@contextmanager
def slow_link(cluster, bytes_a_second):
    """Yield a relay to the cluster's first broker. Clients that connect to its `servers` stay on it."""
    with _Relay(("127.0.0.1", cluster.relay_port), _Connection) as relay:
        relay.target, relay.speed, relay.link = cluster.relayed_port, bytes_a_second, threading.Lock()
        relay.servers = f"127.0.0.1:{cluster.relay_port}"
        threading.Thread(target=relay.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield relay
        finally:
            relay.shutdown()
