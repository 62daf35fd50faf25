"""What users hold: jobs, streams and explanations."""
