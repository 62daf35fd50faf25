"""Rounds numbers for people to read, and writes an unknown value as a dash."""

_UNKNOWN = "-"
_SPANS = (("d", 86_400, 2), ("h", 3600, 2), ("min", 60, 2), ("s", 1, 1), ("ms", 1e-3, 1), ("us", 1e-6, 1))
_SIZES = (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10))


def _three_digits(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"


def count(number: float | None) -> str:
    return _UNKNOWN if number is None else f"{number:,.0f}"


def counted(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'' if number == 1 else 's'}"


def share(fraction: float | None) -> str:
    if fraction is None:
        return _UNKNOWN
    return "<0.0001%" if 0 < fraction < 1e-6 else f"{_three_digits(100 * fraction)}%"


def span(seconds: float | None) -> str:
    if seconds is None:
        return _UNKNOWN
    for unit, length, least in _SPANS:
        if abs(seconds) >= least * length:
            return f"{_three_digits(seconds / length)} {unit}"
    return f"{_three_digits(seconds * 1e9)} ns" if seconds else "0 s"


def size(byte_count: float | None) -> str:
    if byte_count is None:
        return _UNKNOWN
    unit, length = next(((unit, length) for unit, length in _SIZES if byte_count >= length), ("B", 1))
    return f"{_three_digits(byte_count / length)} {unit}"
