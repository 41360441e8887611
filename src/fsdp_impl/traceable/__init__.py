"""Data parallelism as ordinary differentiable operations, which `torch.compile` can trace."""

from fsdp_impl.traceable.front import data_parallel

__all__ = ["data_parallel"]
