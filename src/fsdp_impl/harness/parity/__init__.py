"""`parity`: whole loss curves of an engine, its baselines and one process."""
