"""Reads input from files, and tracks a checkpoint's position in them."""
