"""The state of a training run, to go on from: sharded checkpoints and whole state dicts."""
