"""Reads every kind of input through the interfaces in `contract`."""
