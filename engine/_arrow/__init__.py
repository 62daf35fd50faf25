"""Small helpers over pyarrow that do not depend on jobs."""
