"""What a run tells its user: what was sharded, and the figures of its steps."""
