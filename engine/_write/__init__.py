"""Writes results to an output folder, with checkpoints from which a later call resumes."""
