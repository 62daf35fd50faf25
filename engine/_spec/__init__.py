"""What a job says, checked and frozen, before it has met any log."""
