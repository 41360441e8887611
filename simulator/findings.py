"""What the device's checks have found, in this process and in those that it starts."""

import os


class Findings:
    """The device raises at the faulty call, and also writes here, in case that is swallowed."""

    def __init__(self, folder):
        self._path = folder / f"findings-{os.getpid()}"
        self._path.touch()
        self._taken = 0
        os.environ["SIM_FINDINGS"] = str(self._path)

    def take(self):
        """Those since the last call."""
        lines = self._path.read_text().splitlines()
        found, self._taken = lines[self._taken :], len(lines)
        return found
