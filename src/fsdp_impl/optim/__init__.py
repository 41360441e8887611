"""An optimizer's step on sharded parameters: on the shards, or on whole tensors at owners."""
