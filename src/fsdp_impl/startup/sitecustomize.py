"""Python imports this as it starts, in a program under `run` and in every Python that it starts.

Those may be ranks, as Lightning's are, and all ranks must use one engine.
"""

import importlib
import importlib.util
import os
import sys
from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))


class _InstallAfterTorch:
    """A finder that calls `install()` once torch is imported, or fsdp_impl if that came first."""

    def __init__(self) -> None:
        self._busy = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if self._busy or name not in ("torch", "fsdp_impl"):
            return None
        spec = self._unwatched(importlib.util.find_spec, name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_install(module: Any) -> None:
                self._unwatched(execute, module)
                if self in sys.meta_path:
                    sys.meta_path.remove(self)
                    _install()

            spec.loader.exec_module = execute_and_install
        return spec

    def _unwatched(self, function: Any, argument: Any) -> Any:
        self._busy = True
        try:
            return function(argument)
        finally:
            self._busy = False


def _install() -> None:
    if not importlib.util.find_spec("fsdp_impl"):  # `run` found it in its working directory
        sys.path.append(os.path.dirname(os.path.dirname(_FOLDER)))
    import json  # not at the start of every Python

    arguments = json.loads(os.environ.get("FSDP_IMPL_INSTALL", "{}"))
    importlib.import_module("fsdp_impl").install(**arguments)


def _let_cpus_shard() -> None:
    """By its path, since importing the package would import torch."""
    file = os.path.join(_FOLDER, "huggingface.py")
    spec: Any = importlib.util.spec_from_file_location("fsdp_impl.startup.huggingface", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    module.shard_on_the_cpu(always=False)


def _give_way() -> None:
    """Leave `sys.path` as it would have been, and import the `sitecustomize` that this one hid."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    ours = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    try:
        _give_way()
    finally:
        # Another environment's Python, such as a tool's, may have another torch.
        if os.environ.get("FSDP_IMPL_RUN_PREFIX") == sys.prefix:
            _let_cpus_shard()
            if "torch" in sys.modules:
                _install()
            else:
                sys.meta_path.insert(0, _InstallAfterTorch())
