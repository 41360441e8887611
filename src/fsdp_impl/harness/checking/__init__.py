"""`check`: the first tensor that sharding changes, and its likely cause."""
