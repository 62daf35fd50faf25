"""The built-in sinks. Each knows its own system, and `_write/delivery` owns the protocol."""
