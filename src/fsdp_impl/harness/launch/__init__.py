"""Starting ranks, and getting an answer however they end."""
