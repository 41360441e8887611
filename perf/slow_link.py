"""A real slow link: ranks in a network namespace of their own, whose loopback the kernel shapes."""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from fsdp_impl.comm.cpu import links
from perf.contenders import line_up_with_keeping
from perf.instruments import Rig
from perf.workloads import SHAPES

_SHAPE = "ip link set lo up && tc qdisc add dev lo root tbf rate 2gbit burst 1mb latency 200ms"
_INSIDE = ["unshare", "--net", "--map-root-user", "sh", "-c", f'{_SHAPE} && exec "$@"', "sh"]


def why_not():
    """What keeps this machine from making such a link, or None."""
    try:
        trial = subprocess.run([*_INSIDE, "true"], capture_output=True, text=True)
    except OSError as error:
        return str(error)
    return trial.stderr.strip() if trial.returncode else None


def step_times(shape, seconds):
    """As `Rig.step_times`, for `line_up_with_keeping`."""
    with TemporaryDirectory() as folder:
        result = Path(folder, "times.json")
        command = [sys.executable, "-m", "perf.slow_link", shape, str(seconds), result]
        subprocess.run([*_INSIDE, *command], cwd=Path(__file__).parents[1], check=True)
        return json.loads(result.read_text())


if __name__ == "__main__":
    shape, seconds, result = sys.argv[1:]
    os.environ[links.SWITCH] = "0"  # or this engine would go round the link
    times = Rig().step_times(SHAPES[shape], line_up_with_keeping(), float(seconds))
    Path(result).write_text(json.dumps(times))
