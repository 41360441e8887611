"""Running the scripts of `clients/scripts` on one engine or another, and comparing the results.

A script takes `--output_dir`, and leaves there `log.json`, `model/` and `checkpoint-2`, from which
`--resume_from_checkpoint` goes on.
"""

import json
import math
import os
import runpy
import subprocess
import sys
import sysconfig
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from safetensors.torch import load_file

import fsdp_impl
from clients import inside
from fsdp_impl.harness.tensors import distance

HERE = Path(__file__).parent
SCRIPTS = HERE / "scripts"
CHECKPOINT = 2
FP32 = {"rtol": 1e-5, "atol": 1e-5}
_CURVES = ("loss", "grad_norm", "eval_loss", "reward", "kl", "rewards/margins")


@dataclass
class Result:
    """`curves` has the values of each name and step. `found` is what `then` gave on each rank."""

    folder: Path
    curves: dict
    weights: dict
    found: list = field(default_factory=list)

    @classmethod
    def read(cls, folder, engine, world, found=()):
        for rank in range(world):
            engines = json.loads((folder / f"engines-{rank}.json").read_text())
            assert set(engines) == {engine}, f"rank {rank} did not run {engine}"
        curves = {}
        for entry in json.loads((folder / "log.json").read_text()):
            for name in entry.keys() & _CURVES:
                curves.setdefault((name, entry["step"]), []).append(float(entry[name]))
        (file,) = (folder / "model").glob("*.safetensors")
        return cls(folder, curves, load_file(file), list(found))

    def after_checkpoint(self):
        return replace(self, curves={k: v for k, v in self.curves.items() if k[1] > CHECKPOINT})


@dataclass
class Job:
    """A script with its arguments. `then` is called on each rank with the script's globals."""

    ranks: object
    folder: Path
    script: str
    arguments: list = field(default_factory=list)
    environ: dict = field(default_factory=dict)
    world: int = 2
    then: object = None
    installs: bool = True

    def run(self, engine, resume=None):
        """On forked ranks, which need not import anything. For "ddp" the arguments must ask."""
        output = self.folder / (f"{engine} from {resume.folder.name}" if resume else engine)
        argv = self._argv(output, resume)
        options = {"preload": _imported_libraries(), "timeout": 200}
        install = self.installs and engine == "fsdp_impl"
        found = self.ranks(self.world, _play, install, argv, self.environ, self.then, **options)
        return Result.read(output, engine, self.world, found)

    def launch(self, *launcher):
        """As a user types it: the launcher's words, then `-m fsdp_impl run` and the script."""
        return self._launch([launcher])

    def launch_on(self, hosts):
        """The same, with a torchrun on each of `support.hosts`' hosts."""
        options = [f"--nnodes={len(hosts)}", f"--nproc-per-node={self.world // len(hosts)}"]
        options.append(f"--master-addr={hosts[0].address}")
        return self._launch(
            [[*host.prefix, "torchrun", *options, f"--node-rank={host.number}"] for host in hosts]
        )

    def _launch(self, launchers):
        output = self.folder / "launched"
        path = [HERE / "site", HERE.parent, os.environ.get("PYTHONPATH")]
        environ = os.environ | self.environ
        environ |= {
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
            "CLIENTS_OUTPUT": str(output),
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
        }
        with ExitStack() as stack:
            started = []
            for launcher in launchers:
                command = [*map(str, launcher), "-m", "fsdp_impl", "run", *self._argv(output)]
                process = subprocess.Popen(command, env=environ, cwd=self.folder)
                started.append(stack.enter_context(process))
                stack.callback(process.terminate)  # a launcher then ends its ranks
            for process in started:
                assert process.wait(timeout=400) == 0
        return Result.read(output, "fsdp_impl", self.world)

    def _argv(self, output, resume=None):
        argv = [SCRIPTS / self.script, *self.arguments]
        if resume:
            argv += ["--resume_from_checkpoint", resume.folder / f"checkpoint-{CHECKPOINT}"]
        return [*map(str, argv), "--output_dir", str(output)]


def _imported_libraries():
    libraries = ("trl", "datasets", "lightning", "safetensors", "clients", "verl", "axolotl")
    return [name for name in list(sys.modules) if name.partition(".")[0] in libraries]


def _play(install, argv, environ, then):
    torch.set_default_device(None)
    os.environ.update(environ)
    sys.argv = argv
    inside.prepare(argv[-1])
    if install:
        fsdp_impl.install()
    sys.path.insert(0, str(SCRIPTS))
    names = runpy.run_path(argv[0], run_name="__main__")
    return then and then(names)


def assert_same(ours, theirs, **tolerances):
    """The same curves and saved weights; with no tolerances, the same bits."""
    tolerances = tolerances or {"rtol": 0, "atol": 0}
    assert sum(name == "loss" for name, _ in theirs.curves) >= 2 and theirs.weights
    torch.testing.assert_close(ours.curves, theirs.curves, **tolerances)
    torch.testing.assert_close(ours.weights, theirs.weights, **tolerances)


def assert_resumes(job, ours):
    assert_same(job.run("fsdp_impl", ours).after_checkpoint(), ours.after_checkpoint())


def assert_trains_as_on_fsdp2(job):
    theirs, ours = job.run("fsdp2"), job.run("fsdp_impl")
    assert_same(ours, theirs, **FP32)
    return ours, theirs


def assert_matches_fsdp2(job):
    """It trains as on FSDP2, and goes on from its own checkpoint and from FSDP2's."""
    ours, theirs = assert_trains_as_on_fsdp2(job)
    assert_resumes(job, ours)
    switched = job.run("fsdp_impl", theirs)
    assert_same(switched.after_checkpoint(), theirs.after_checkpoint(), **FP32)
    return ours, theirs


def assert_rounds_like_fsdp2(half, full):
    theirs, ours = half.run("fsdp2"), half.run("fsdp_impl")
    assert_rounds_alike(ours, theirs, replace(full, folder=full.folder / "fp32").run("fsdp2"))
    assert_resumes(half, ours)


def assert_rounds_alike(ours, theirs, exact):
    """In half precision the engines add gradients differently, so fp32 is the yardstick."""
    assert ours.curves["loss", 1] == theirs.curves["loss", 1]
    assert theirs.curves != exact.curves
    for part in ("curves", "weights"):
        error, allowed = (_distance(run, exact, part) for run in (ours, theirs))
        assert error <= 2 * allowed, part


def _distance(a, b, part):
    a, b = getattr(a, part), getattr(b, part)
    assert a.keys() == b.keys()
    return math.hypot(*(distance(torch.as_tensor(a[k]), torch.as_tensor(b[k])) for k in a))


def trainer_arguments(model, **changes):
    """A command line for `TrainingArguments`: four steps, with a checkpoint after two."""
    usual = {
        "model": model,
        "max_steps": 4,
        "save_steps": CHECKPOINT,
        "logging_steps": 1,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-4,  # or Adam turns the rounding of a zero gradient into a whole step
        "max_grad_norm": 0.5,
        "bf16": False,
        "report_to": "none",
        "disable_tqdm": "True",
        "dataloader_pin_memory": False,
    }
    words = []
    for name, value in (usual | changes).items():
        if value is not None:
            words += [f"--{name}"] if value is True else [f"--{name}", value]
    return words
