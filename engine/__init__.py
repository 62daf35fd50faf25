"""Floodmark: an event-time window engine that runs inside a Python process."""

from engine._errors import FloodmarkError, InputError, JobError, StateError

__all__ = ["FloodmarkError", "InputError", "JobError", "StateError"]
