"""These are the kinds of window. A job takes an object, or its text: `Tumbling("1m")` is `"tumbling(1m)"`.

A window is the span `[start, end)` for one key. Only windows that hold a row exist, so the cost follows the rows and
not the span of time.
"""

from engine._spec.windows import Calendar, Cumulative, Session, Sliding, Tumbling, Window

__all__ = ["Calendar", "Cumulative", "Session", "Sliding", "Tumbling", "Window"]
