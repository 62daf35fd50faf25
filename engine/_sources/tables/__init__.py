"""Reads tables whose commit log, and not their folder's listing, says which files hold their rows."""
