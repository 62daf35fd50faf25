"""Fits a job to the types of a log: its ticks, columns, accumulators and output schemas."""
