"""Logs of every kind, behind the one contract in `contract`."""
