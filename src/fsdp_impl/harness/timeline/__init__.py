"""A model of a step on GPUs: what an engine issues, replayed under a cluster's costs."""
