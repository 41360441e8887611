"""Data parallelism as ordinary differentiable operations, which `torch.compile` can trace."""
