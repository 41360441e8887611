"""Gathers and reductions of one bucket, and the gradients that they leave."""
