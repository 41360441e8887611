"""Programs that once showed a fault, by what they showed."""

FOUND = {}
