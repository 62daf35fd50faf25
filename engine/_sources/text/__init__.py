"""Reads CSV and JSON text as Arrow batches."""
