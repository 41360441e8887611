"""`plan`: what a model would cost on a mesh that need not exist."""
