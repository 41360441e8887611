"""`python -m simulator COMMAND ...` runs a command on the device, and fails if it finds a race."""

import subprocess
import sys
import tempfile
from pathlib import Path

from simulator.build import NoCompiler, plug_in
from simulator.findings import Findings


def main(command):
    if not command:
        return __doc__
    try:
        plug_in()
    except NoCompiler as error:
        return str(error)
    with tempfile.TemporaryDirectory() as folder:
        findings = Findings(Path(folder))
        status = subprocess.call(command)
        if found := findings.take():
            return "\n".join(["The simulated device found:", *found])
    print("The simulated device found no race.", file=sys.stderr)
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
