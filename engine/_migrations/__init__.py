"""Converts what earlier releases stored to the present format. Each kind of stored data has one module here."""
