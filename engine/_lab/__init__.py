"""This package holds the tools around the engine: `tune`, the doctor, their reports, sample logs and metrics."""
