"""The order of a pass's operations, which all ranks keep, also after an exception."""
