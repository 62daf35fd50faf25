"""The graph of operators to which every job and join is lowered, and the contracts that its parts keep."""
