"""Has accelerate and the Trainer shard on the CPU, which by themselves they do only on GPUs.

Neither is imported before the script does so, since both read the environment as they load.
"""

import functools
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any


def shard_on_the_cpu() -> None:
    """For the rest of the process."""
    _after_import("accelerate.state", _adapt_accelerate)
    _after_import("transformers.training_args", _adapt_trainer)


def _adapt_accelerate(module: Any) -> None:
    start_process, start_state = module.PartialState.__init__, module.AcceleratorState.__init__

    @functools.wraps(start_process)
    def on_the_cpu(state: Any, cpu: bool = False, **options: Any) -> None:
        start_process(state, True, **options | {"backend": None})

    @functools.wraps(start_state)
    def as_on_gpus(state: Any, *args: Any, **options: Any) -> None:
        if options.get("fsdp_plugin") or os.getenv("ACCELERATE_USE_FSDP", "").lower() == "true":
            process = module.PartialState()
            if process.distributed_type == module.DistributedType.MULTI_CPU:
                process.distributed_type = module.DistributedType.MULTI_GPU
        start_state(state, *args, **options)

    module.PartialState.__init__, module.AcceleratorState.__init__ = on_the_cpu, as_on_gpus


def _adapt_trainer(module: Any) -> None:
    validate = module.TrainingArguments.__post_init__

    @functools.wraps(validate)
    def on_the_cpu(arguments: Any) -> None:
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
