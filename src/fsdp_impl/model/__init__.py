"""What a sharded model is made of: units, parameters and buckets. Nothing here runs a pass."""
