"""Libraries that know a parameter by its identity, in an object outside the optimizer."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor


def redirect(
    optimizer: Any, stand_ins: Mapping[int, Tensor], places: Mapping[int, tuple[int, int]]
) -> dict[str, Any]:
    """Attributes to replace during a call, so that stand-ins get their parameters' options.

    bitsandbytes has one manager of them, by which transformers keeps embeddings' state in 32 bits.
    """
    manager: Any = vars(optimizer).get("mng")
    if not type(manager).__module__.startswith("bitsandbytes"):
        return {}
    if not optimizer.initialized:
        optimizer.check_overrides()
    own = copy.copy(manager)
    own.index2config, own.module_weight_config_triple = {}, []
    own.pid2config = {
        id(new): manager.index2config.get(places[key], {}) | manager.pid2config.get(key, {})
        for key, new in stand_ins.items()
    }
    return {"mng": own}
