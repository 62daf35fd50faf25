"""Fits a job to the types of a log: ticks, columns, accumulators and the schemas of the output."""
