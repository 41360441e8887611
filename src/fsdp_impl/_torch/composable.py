"""The marks by which torch's composable functions (`replicate`, `checkpoint`) know each other."""

import inspect
from collections import OrderedDict
from typing import Any

from torch import nn
from torch.distributed import fsdp
from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY, RegistryItem


def mark_as_sharded(module: nn.Module, state: Any) -> None:
    """`replicate` then leaves the module alone, and `fully_shard.state` gives `state`."""
    vars(module).setdefault(REGISTRY_KEY, OrderedDict())["fully_shard"] = RegistryItem()
    vars(module).setdefault(STATE_KEY, OrderedDict())[inspect.unwrap(fsdp.fully_shard)] = state


def state_of(module: nn.Module) -> Any:
    return vars(module)[STATE_KEY][inspect.unwrap(fsdp.fully_shard)]


def is_replicated(module: nn.Module) -> bool:
    return "replicate" in vars(module).get(REGISTRY_KEY, ())


def is_checkpointed(module: nn.Module) -> bool:
    return "checkpoint" in vars(module).get(REGISTRY_KEY, ())
