"""Each flight from New York in 2013, with the latest weather at its airport when it was due to leave.

The data is that of `flights.py`. From the project's folder:

    python -m examples.flight_weather
"""

import pyarrow as pa
from pyarrow import csv

from engine import Join, Side
from examples.flights import ZONE, data_folder, load_flights

JOIN = Join(
    left=Side(time="scheduled", key="origin", watermark="bounded(1d)"),
    right=Side(time="observed", key="origin", watermark="monotonic()"),
    match="asof()",
    how="left",
)


def load_weather() -> pa.Table:
    """Hourly reports, in the order of their times."""
    weather = csv.read_csv(data_folder() / "weather.csv")
    observed = weather["time_hour"].cast(pa.timestamp("s", ZONE))
    return weather.select(["origin", "temp", "precip", "visib"]).append_column("observed", observed).sort_by("observed")


def main() -> None:
    by_visibility = JOIN.then(
        columns={"clear": "visib >= 1"},
        key="clear",
        window="calendar(year)",
        aggregates={"flights": "count()", "delay": "mean(dep_delay)"},
    )
    for row in by_visibility.run(load_flights(), load_weather()).windows.to_pylist():
        sight = "a mile or more" if row["clear"] else "under a mile"
        print(
            f"With a visibility of {sight}, {row['flights']:,} flights left {row['delay']:.0f} minutes late on average."
        )


if __name__ == "__main__":
    main()
