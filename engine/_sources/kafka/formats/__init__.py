"""Decodes messages a batch at a time. Each message gives one row, which is a bad row if it cannot be read."""
