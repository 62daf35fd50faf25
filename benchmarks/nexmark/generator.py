"""The events, after the description of the Nexmark suites of Apache Beam and Apache Flink.

Of every 50 events, one is a person, three are auctions and 46 are bids. They come in order, 10,000 to a second. The
columns of random padding, which no query here reads, are left out.
"""

import numpy as np
import pyarrow as pa

RATE = 10_000
START = 1_700_006_400_000
FIRST_ID = 1000
ACTIVE_PEOPLE, OPEN_AUCTIONS, LEAD = 1000, 100, 10
"""A bid may name one of the next LEAD people or auctions, which are yet to be announced."""
HOT_STRIDE = 100
SIDE_KEYS = 10_000
STATES = ["AZ", "CA", "ID", "OR", "WA", "WY"]
CITIES = ["Phoenix", "Los Angeles", "San Francisco", "Boise", "Portland", "Bend", "Redmond", "Seattle", "Kent"]
HOT_CHANNELS = ["search", "social", "mail", "direct"]


def make_tables(events, seed=0):
    """`person`, `auction` and `bid`, and the `side` table of q13. `seen` stands in for a bid's processing time."""
    rng, numbers = np.random.default_rng(seed), np.arange(events)
    people, auctions, bids = (
        numbers[(low <= numbers % 50) & (numbers % 50 < high)] for low, high in ((0, 1), (1, 4), (4, 50))
    )

    def times(at, later=0):
        return pa.array(START + at * 1000 // RATE + later, pa.timestamp("ms"))

    def ids(newest, active, hot_share, hot_offset=0):
        """The hot one of the moment, or else any recent one."""
        recent = rng.integers(np.maximum(newest + 1 - active, 0), newest + 1 + LEAD)
        hot = newest // HOT_STRIDE * HOT_STRIDE + hot_offset
        return FIRST_ID + np.where(rng.random(len(newest)) < hot_share, hot, recent)

    def prices(count):
        return np.round(100 * 10 ** (6 * rng.random(count))).astype(np.int64)

    def texts(choices, picks):
        return pa.array(choices).take(picks)

    def named(prefix, count):
        return [f"{prefix}-{number}" for number in range(count)]

    longest = 2 * OPEN_AUCTIONS * 50 // 3 * 1000 // RATE
    channels = np.where(rng.random(len(bids)) < 0.5, rng.integers(0, 4, len(bids)), rng.integers(4, 10_004, len(bids)))
    tables = {
        "person": {
            "id": FIRST_ID + np.arange(len(people)),
            "name": texts(named("person", 100), rng.integers(0, 100, len(people))),
            "city": texts(CITIES, rng.integers(0, len(CITIES), len(people))),
            "state": texts(STATES, rng.integers(0, len(STATES), len(people))),
            "ts": times(people),
        },
        "auction": {
            "id": FIRST_ID + np.arange(len(auctions)),
            "item": named("item", len(auctions)),
            "reserve": prices(len(auctions)) + prices(len(auctions)),
            "seller": ids(auctions // 50, ACTIVE_PEOPLE, 0.75),
            "category": rng.integers(10, 15, len(auctions)),
            "ts": times(auctions),
            "expires": times(auctions, 1 + rng.integers(0, longest, len(auctions))),
        },
        "bid": {
            "event": bids,
            "auction": ids(bids // 50 * 3 + 2, OPEN_AUCTIONS, 0.5),
            "bidder": ids(bids // 50, ACTIVE_PEOPLE, 0.75, 1),
            "price": prices(len(bids)),
            "channel": texts([*HOT_CHANNELS, *named("channel", 10_000)], channels),
            "ts": times(bids),
            "seen": times(bids, 500),
        },
        "side": {
            "slot": np.arange(SIDE_KEYS),
            "label": named("value", SIDE_KEYS),
            "ts": times(np.zeros(SIDE_KEYS, np.int64)),
        },
    }
    return {name: pa.table(columns) for name, columns in tables.items()}
