"""Has accelerate and the Trainer shard on the CPU, which by themselves they do only on GPUs.

Neither is imported before the script does so, since both read the environment as they load.
"""

import functools
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any


def shard_on_the_cpu(*, always: bool) -> None:
    """For the rest of the process.

    Unless `always`, it changes only a launched rank that asks for FSDP and has no accelerator.
    """

    def applies(asks: Any) -> bool:
        return always or (bool(asks) and _is_a_cpu_rank())

    _after_import("accelerate.state", functools.partial(_adapt_accelerate, applies))
    _after_import("transformers.training_args", functools.partial(_adapt_trainer, applies))


def _is_a_cpu_rank() -> bool:
    launched = os.getenv("LOCAL_RANK", "-1") != "-1"
    on_xla = "torch_xla" in sys.modules  # which torch does not count as an accelerator
    return launched and not on_xla and not sys.modules["torch"].accelerator.is_available()


def _is_configured() -> bool:
    return os.getenv("ACCELERATE_USE_FSDP", "").lower() == "true"


def _adapt_accelerate(applies: Callable[[Any], bool], module: Any) -> None:
    start_process, start_state = module.PartialState.__init__, module.AcceleratorState.__init__
    kinds = module.DistributedType

    @functools.wraps(start_process)
    def on_the_cpu(state: Any, cpu: bool = False, **options: Any) -> None:
        if applies(_is_configured()):
            cpu, options["backend"] = True, None
        start_process(state, cpu, **options)

    @functools.wraps(start_state)
    def as_on_gpus(state: Any, *args: Any, **options: Any) -> None:
        if (options.get("fsdp_plugin") or _is_configured()) and applies(True):
            if module.PartialState(True).distributed_type == kinds.NO:
                module.PartialState._reset_state()  # made before the script asked
            process = module.PartialState(True)
            if process.distributed_type == kinds.MULTI_CPU:
                process.distributed_type = kinds.MULTI_GPU
        start_state(state, *args, **options)

    module.PartialState.__init__, module.AcceleratorState.__init__ = on_the_cpu, as_on_gpus


def _adapt_trainer(applies: Callable[[Any], bool], module: Any) -> None:
    validate = module.TrainingArguments.__post_init__

    @functools.wraps(validate)
    def on_the_cpu(arguments: Any) -> None:
        if applies(arguments.fsdp or _is_configured()):
            arguments.use_cpu, arguments.tf32 = True, None
        validate(arguments)

    module.TrainingArguments.__post_init__ = on_the_cpu


def _after_import(name: str, adapt: Callable[[Any], None]) -> None:
    class Finder:
        def find_spec(self, wanted: str, path: Any = None, target: Any = None) -> Any:
            if wanted != name:
                return None
            sys.meta_path.remove(self)
            try:
                spec: Any = importlib.util.find_spec(name)
            finally:
                sys.meta_path.insert(0, self)
            if spec is not None:
                execute = spec.loader.exec_module

                def execute_and_adapt(module: Any) -> None:
                    execute(module)
                    adapt(module)

                spec.loader.exec_module = execute_and_adapt
            return spec

    if name in sys.modules:
        adapt(sys.modules[name])
    else:
        sys.meta_path.insert(0, Finder())
