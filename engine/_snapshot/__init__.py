"""A stream's whole state as bytes. docs/reference/formats.md describes them, and every later release must read them."""
