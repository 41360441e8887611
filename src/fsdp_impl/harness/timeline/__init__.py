"""A model of a step on GPUs: record what an engine issues, and replay it under a cluster's costs."""
