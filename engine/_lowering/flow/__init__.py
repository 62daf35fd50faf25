"""Lowers a flow: works out what each step needs, fits it to its rows, and connects it to the graph."""
