"""Converts a column of times, of any type or format, to ticks since the epoch."""

from engine._times.reader import TimeReader
from engine._times.spelling import Spelling
from engine._times.text import compile_format
from engine._times.zones import zone_info

__all__ = ["Spelling", "TimeReader", "compile_format", "zone_info"]
