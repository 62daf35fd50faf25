"""Joins. Each side is read and timed as a job's log is, and then the rows of both meet in shards of their keys."""
