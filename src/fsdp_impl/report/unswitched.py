"""Telling a switched script that it trains without this engine, and what would change that."""

import gc
import sys
from traceback import walk_stack
from typing import Any

import torch.distributed as dist

from fsdp_impl._torch.engine import outside_compiler
from fsdp_impl.comm.channel import channels
from fsdp_impl.process import log

# By the name of the class that wraps a model. The first that is found counts.
_WRAPPERS = {
    "DeepSpeedEngine": "DeepSpeed",
    "FullyShardedDataParallel": "FSDP1",
    "FSDPModule": "FSDP2",
    "DistributedDataParallel": "DDP",
}
# By the package that calls the optimizer. Those that are built on others come first.
_SETTINGS = {
    "verl": "set verl's actor_rollout_ref.actor.strategy=fsdp2",
    "axolotl": "give axolotl `fsdp_version: 2` and an fsdp_config",
    "lightning": "give Lightning a ModelParallelStrategy",
    "pytorch_lightning": "give Lightning a ModelParallelStrategy",
    "transformers": 'give the Trainer --fsdp, and no "version": 1 in its --fsdp_config',
    "accelerate": "give accelerate `distributed_type: FSDP` and `fsdp_version: 2`",
}
_OWN_LOOP = "call torch.distributed.fsdp.fully_shard(model), or fsdp_impl.auto_shard(model)"

_has_stepped = False


@outside_compiler
def before_any_step(*_: Any) -> None:
    global _has_stepped
    if _has_stepped:
        return
    _has_stepped = True
    if not channels and not (dist.is_initialized() and dist.get_rank()):  # sharding makes one
        log.warning("An optimizer steps, but nothing runs on fsdp_impl. %s", _diagnosis())


def _diagnosis() -> str:
    """Nothing leads from a parameter to its wrapper, so this looks at every object, once."""
    classes = {base.__name__ for cls in set(map(type, gc.get_objects())) for base in cls.__mro__}
    uses = next((name for cls, name in _WRAPPERS.items() if cls in classes), None)
    if uses == "FSDP2":
        return "The model was sharded before install(), so it stays on FSDP2. Call it first."
    frames = walk_stack(sys._getframe())
    callers = {frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames}
    setting = next((text for name, text in _SETTINGS.items() if name in callers), _OWN_LOOP)
    found = f"The script uses {uses}" if uses else "No model is sharded"
    return f"{found}, and only FSDP2 is switched. To select that, {setting}."
