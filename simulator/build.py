"""Compiling the device, once for each version of its source and of torch."""

import hashlib
import os
import shutil
import sys
from pathlib import Path

SOURCES = Path(__file__).with_name("csrc")
BUILDS = Path(__file__).parents[1] / "build" / "simulator"
NAME = "_simulator"


class NoCompiler(RuntimeError):
    pass


def build():
    """The folder that makes `import torch` load the device, when it is on Python's path."""
    import torch
    from filelock import FileLock

    digest = hashlib.sha256(f"{sys.version} {torch.__version__}".encode())
    for source in Path(__file__), *sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    folder = BUILDS / f"torch-{torch.__version__}-{digest.hexdigest()[:8]}"
    entry_points = folder / "simulator-0.dist-info" / "entry_points.txt"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "building"):
        if not entry_points.exists():
            _compile(folder)
            entry_points.parent.mkdir(exist_ok=True)
            entry_points.with_name("METADATA").write_text("Name: simulator\nVersion: 0\n")
            entry_points.write_text("[torch.backends]\nsim = simulator.plugin:register\n")
    return folder


def _compile(folder):
    from torch.utils import cpp_extension

    # pip puts ninja beside Python, in an environment that need not be activated.
    os.environ["PATH"] += f"{os.pathsep}{Path(sys.executable).parent}"
    for tool in cpp_extension.get_cxx_compiler(), "ninja":
        if shutil.which(tool) is None:
            raise NoCompiler(f"the simulated device needs {tool} to build, and there is none")
    print("Building the simulated device, which takes a minute once.", file=sys.stderr)
    (folder / "lock").unlink(missing_ok=True)  # torch's own, left by a build that was killed
    sources = sorted(map(str, SOURCES.glob("*.cpp")), reverse=True)  # the slowest first
    flags = ["-O1", "-DNDEBUG"]  # some of torch's classes have other members without NDEBUG
    cpp_extension.load(NAME, sources, extra_cflags=flags, build_directory=str(folder))


def plug_in():
    """Give the device to this process, and to every Python process that it starts."""
    from simulator import plugin

    paths = [str(build()), str(Path(__file__).parents[1])]
    sys.path += paths
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *paths]))
    plugin.register()
