"""Rounds the durations that advice names, so that they read as people write them."""

from engine._spec.quantities import INT64_MAX, NANOS, Duration


def in_two_digits(nanos: int, *, down: bool = False) -> Duration:
    """Round a positive duration up, or `down`, to at most two significant digits of one unit."""
    unit = next((NANOS[unit] for unit in ("d", "h", "m") if nanos >= 5 * NANOS[unit]), None)
    unit = unit or next(NANOS[unit] for unit in ("s", "ms", "us", "ns") if nanos >= NANOS[unit])
    unit *= 10 ** max(len(str(nanos // unit)) - 2, 0)
    return Duration(min(nanos // unit if down else -(-nanos // unit), INT64_MAX // unit) * unit)
