"""Keeps a broker running until Ctrl-C or SIGTERM."""

import signal
from contextlib import suppress

from tests.kafka_broker.cluster import running_cluster

if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), running_cluster() as cluster:
        print(f"FLOODMARK_KAFKA={cluster.servers}", flush=True)
        signal.pause()
