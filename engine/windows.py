"""The kinds of window. Each is `[start, end)`, and exists only while it holds a row."""

from engine._spec.windows import Calendar, Cumulative, Session, Sliding, Tumbling, Window

__all__ = ["Calendar", "Cumulative", "Session", "Sliding", "Tumbling", "Window"]
