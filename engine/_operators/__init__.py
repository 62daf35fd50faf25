"""The operators. Each has a node, which the planner sees, and usually a class that runs it for one shard."""
