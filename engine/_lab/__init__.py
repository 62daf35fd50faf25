"""Tools that replay a log to learn about it: tuning, the doctor, samples and metrics."""
