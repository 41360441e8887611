"""Tools that prove an engine right on real processes."""
