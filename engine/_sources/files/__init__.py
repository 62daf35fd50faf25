"""A log in files."""
