"""Small helpers over pyarrow, which know nothing of jobs."""
