"""The executor, which runs any graph. It knows operators only by the contracts of `_graph`."""
