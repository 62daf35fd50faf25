"""What happens to rows once they have their steps. `contract` says what a stage is, and `shard` chains them."""
