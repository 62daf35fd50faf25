"""The public classes: jobs, joins, streams and explanations."""
