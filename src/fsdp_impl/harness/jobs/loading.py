"""Finds the job that a command line names: FILE.py:JOB, or a Hugging Face model."""

import importlib.util
import sys
import zlib
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from fsdp_impl.harness.errors import UsageError, brief, users_line
from fsdp_impl.harness.jobs.job import Job
from fsdp_impl.harness.jobs.pretrained import pretrained_job


@dataclass(frozen=True)
class _JobInFile(Job):
    """Reaches a rank by running its file again, as under torchrun, so it need not pickle."""

    source: str = ""

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_quietly, (self.source,)


def _load_quietly(source: str) -> Job:
    with redirect_stdout(None):  # the caller has shown what the file prints
        return load_job(source)


def names_a_file(source: str) -> bool:
    return source.endswith(".py") or ":" in source


def load_job(source: str) -> Job:
    """`source` is FILE.py:JOB, FILE.py if that has one job, or a model's hub name or folder."""
    if not names_a_file(source):
        return pretrained_job(source)
    file, _, name = source.rpartition(":")
    if source.endswith(".py"):
        file, name = source, ""
    path = Path(file).expanduser().resolve()
    namespace = _run_file(path, file)
    jobs = [key for key, value in namespace.items() if isinstance(value, Job)]
    if not name and len(jobs) == 1:
        [name] = jobs
    if name not in namespace:
        problem = f"defines no {name!r}" if name else "needs a job's name, as in FILE.py:JOB"
        known = f"its jobs are {', '.join(jobs)}" if jobs else "it has no fsdp_impl.harness.Job"
        raise UsageError(f"{file} {problem}: {known}")
    job = namespace[name]
    if callable(job) and not isinstance(job, type):
        try:
            job = job()
        except Exception as error:
            raise UsageError(f"{name}() failed: {brief(error)}{users_line(error)}") from error
    if not isinstance(job, Job):
        raise UsageError(f"{file}:{name} is a {type(job).__name__}, not a fsdp_impl.harness.Job")
    return _JobInFile(job.model, job.batch, job.loss, job.optimizer, job.units, f"{path}:{name}")


def _run_file(path: Path, shown: str) -> dict[str, Any]:
    if not path.is_file():
        raise UsageError(f"there is no file {shown}")
    name = f"fsdp_impl_job_{zlib.crc32(bytes(path)):08x}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None:
        raise UsageError(f"{shown} is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    cloudpickle.register_pickle_by_value(module)  # for the engines that it defines
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    try:
        exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot load {shown}: {brief(error)}{users_line(error)}") from error
    return vars(module)
