"""The files of `--report-to`: a JSON line for each step, and at the end a plot of them."""

import atexit
import json
import os
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path

from fsdp_impl.process import log
from fsdp_impl.report.stats import Sample, summarise

# For each panel: its label, the unit of its figures, and those.
_PANELS = (
    ("loss", 1, ["loss"]),
    ("seconds", 1, ["seconds", "waiting_seconds", "slowest_by"]),
    ("MiB sent", 1 << 20, ["bytes_within_hosts", "bytes_across_hosts"]),
    ("GiB", 1 << 30, ["peak_bytes"]),
)
_WRITE_SECONDS = 1.0  # a short step would notice a write of its own
_numbers = count(1)


class StepFiles:
    """Those of one model. A disk that fails costs the report, and not the run."""

    def __init__(self, folder: str, title: str) -> None:
        number = next(_numbers)
        self._path = Path(folder, f"steps{f'-{number}' * (number > 1)}.jsonl").absolute()
        self._title, self._pid, self._has_failed = title, os.getpid(), False
        self._unwritten: list[Sample] = []
        self._write_at = 0.0
        self._try(self._open)
        atexit.register(self._try, self._plot)

    def add(self, sample: Sample) -> None:
        """It is written soon, since a job may be killed."""
        self._unwritten.append(sample)
        if (now := time.monotonic()) > self._write_at:
            self._try(self._write)
            self._unwritten, self._write_at = [], now + _WRITE_SECONDS

    def _try(self, action: Callable[[], None]) -> None:
        try:
            if not self._has_failed and os.getpid() == self._pid:
                action()
        except (OSError, ValueError) as error:
            self._has_failed = True
            log.warning("The report in %s ends here: %s", self._path.parent, error)

    def _open(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._path.open("w", buffering=1)

    def _write(self) -> None:
        records = (vars(summarise([sample])) for sample in self._unwritten)
        self._file.write("".join(f"{json.dumps(record)}\n" for record in records))

    def _plot(self) -> None:
        from matplotlib.figure import Figure

        self._write()
        self._file.close()
        records = list(map(json.loads, self._path.read_text().splitlines()))
        records = records[1:] or records  # the first step would dwarf the others
        figure = Figure(figsize=(9, 9), layout="constrained")
        panels = figure.subplots(len(_PANELS), sharex=True)
        for axes, (label, unit, names) in zip(panels, _PANELS, strict=True):
            for name in names:
                known = [record for record in records if record[name] is not None]
                axes.plot([r["step"] for r in known], [r[name] / unit for r in known], label=name)
            axes.set_ylabel(label)
            if label != "loss":
                axes.axhline(0, color="grey", linewidth=0.5)
            axes.grid(alpha=0.25)
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        panels[0].set_title(self._title, loc="left")
        panels[-1].set_xlabel("step")
        figure.savefig(self._path.with_suffix(".png"), dpi=130)
