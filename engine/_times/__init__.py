"""Turns a column of times, however they are written, into ticks since the epoch."""

from engine._times.reader import TimeReader
from engine._times.spelling import Spelling
from engine._times.text import compile_format
from engine._times.zones import zone_info

__all__ = ["Spelling", "TimeReader", "compile_format", "zone_info"]
