"""A job's options and expressions, checked and frozen before any log is read."""
