"""`shard_optimizer`: any optimizer's own code, run on whole tensors at their owners."""
