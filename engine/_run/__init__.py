"""Takes rows through a plan: checks, the watermark scan, the shards of state, and the threads that drive them."""
