"""What `checkpoint/` and `pretrained/` both need: a model's state, its shards, and safe folders.

All three work from DTensor metadata alone, so they serve any engine's models.
"""
