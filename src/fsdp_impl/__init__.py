"""Fully Sharded Data Parallel training for PyTorch."""

from fsdp_impl.errors import FSDPError

__all__ = ["FSDPError"]
