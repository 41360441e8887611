"""Passing `install` on to Ray's workers, which are no children of the script that called it.

They get its arguments in a variable, and verl's plugin acts on that: see `integrations/_verl.py`.
"""

import json
import os
from typing import Any

from fsdp_impl.startup.options import INSTALL, REPORT_TO


def requested() -> dict[str, Any] | None:
    """The arguments of `install` so far, here or in the process that has started this one."""
    return json.loads(text) if (text := os.environ.get(INSTALL)) else None


def pass_on(**arguments: Any) -> None:
    """Those that are not None. A hook for Ray that the user has set stays."""
    given = {name: value for name, value in arguments.items() if value is not None}
    os.environ[INSTALL] = json.dumps((requested() or {}) | given)
    os.environ.setdefault("RAY_RUNTIME_ENV_HOOK", f"{__name__}.{add_variables.__name__}")


def add_variables(runtime_env: dict[str, Any] | None) -> dict[str, Any]:
    """`ray.init` calls it with the settings for the job's workers."""
    ours = {name: os.environ[name] for name in (INSTALL, REPORT_TO) if name in os.environ}
    runtime_env = dict(runtime_env or {})
    return runtime_env | {"env_vars": ours | dict(runtime_env.get("env_vars") or {})}
