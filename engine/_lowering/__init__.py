"""Lowers each kind of query to a graph of operators, and gives its results their public shape."""
