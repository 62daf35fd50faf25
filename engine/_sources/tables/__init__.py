"""Folders whose rows are given by a commit log, and not by the files that lie in them."""
