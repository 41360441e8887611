"""What the benchmarks found: as text, and as the tables and the plot of docs/performance.md."""

import json
import os
import platform
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

import torch

from fsdp_impl.harness.reports.plots import COLOURS, picture

FORMAT = 1
STORE = Path(__file__).with_name("figures.json")
PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
PLOT = PAGE.with_suffix(".png")
_PANELS = {
    "step-time": "Speed-up over FSDP2 (more is better)",
    "memory": "Peak memory, MiB a rank",
    "traffic": "MiB sent by a rank in a step",
}


def device_model(device):
    if device != "cpu":
        return torch.get_device_module(device).get_device_name()
    name = platform.processor() or platform.machine()
    with suppress(OSError, TypeError):
        name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    return f"{name}, {os.cpu_count()} cores"


class Figures:
    """Tables by name. Each has rows by name, and says what it was measured on."""

    def __init__(self, device):
        self.device = device
        self.tables = {}

    def add(self, table, row, cells, bars=None):
        """`cells` is text by column. `bars` is a number by engine, for the plot."""
        where = f"{device_model(self.device)} ({self.device.upper()}), torch {torch.__version__}"
        rows = self.tables.setdefault(table, {"measured on": where, "rows": {}})["rows"]
        rows[row] = {"cells": cells, "bars": bars or {}}

    def update_docs(self, store=STORE, page=PAGE, plot=PLOT):
        """Rows that were not measured again stay, unless the hardware or torch has changed."""
        stored = json.loads(store.read_text()) if store.exists() else {"format": FORMAT}
        if stored["format"] != FORMAT:
            raise ValueError(f"{store} has format {stored['format']}, not {FORMAT}")
        tables, text = stored.setdefault("tables", {}), page.read_text(encoding="utf-8")
        for name, table in self.tables.items():
            if name in tables and tables[name]["measured on"] == table["measured on"]:
                tables[name]["rows"].update(table["rows"])
            else:
                tables[name] = table
        [(usual, _)] = Counter(table["measured on"] for table in tables.values()).most_common(1)
        text = _replace(text, "hardware", f"Measured on {usual}.")
        for name, table in tables.items():
            text = _replace(text, name, _with_other_hardware(table, usual))
        if panels := {title: tables[name] for name, title in _PANELS.items() if name in tables}:
            _plot(panels, plot)
            text = _replace(text, "plot", f"![Speed, memory and traffic by engine]({plot.name})")
        store.write_text(json.dumps(stored, indent=1) + "\n")
        page.write_text(text, encoding="utf-8")


def markdown(table):
    rows = table["rows"]
    columns = list(dict.fromkeys(column for row in rows.values() for column in row["cells"]))
    lines = [["", *columns]]
    lines += [[name, *(row["cells"].get(c, "") for c in columns)] for name, row in rows.items()]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _with_other_hardware(table, usual):
    if table["measured on"] == usual:
        return markdown(table)
    return f"{markdown(table)}\n\nThis table was measured on {table['measured on']}."


def _replace(text, name, content):
    before, start, rest = text.partition(f"<!-- figures: {name} -->\n")
    _, end, after = rest.partition("<!-- end -->")
    if not end:
        raise ValueError(f"the page has no markers for the figures {name!r}")
    return f"{before}{start}\n{content}\n\n{end}{after}"


def _plot(panels, target):
    """The first panel lies across the top, and the others share the row below."""
    first, *others = panels
    mosaic = [[first] * len(others), others] if others else [[first]]
    engines = {e: None for t in panels.values() for row in t["rows"].values() for e in row["bars"]}
    width = 0.84 / len(engines)
    with picture(target, 0.6 + 3 * len(mosaic)) as figure:
        shares = [len(panels[title]["rows"]) + 0.5 for title in mosaic[-1]]
        keys = {}
        for title, axes in figure.subplot_mosaic(mosaic, width_ratios=shares).items():
            rows = panels[title]["rows"]
            for place, row in enumerate(rows.values()):
                for engine, value in row["bars"].items():
                    index = list(engines).index(engine)
                    x = place + width * (index + 0.5) - 0.42
                    keys[engine] = axes.bar(x, value, width * 0.92, color=COLOURS[index])
                    axes.bar_label(keys[engine], fmt="%.2f" if value < 10 else "%.0f", fontsize=8)
            axes.set_title(title, loc="left", fontsize=11)
            axes.set_xticks(range(len(rows)), list(rows))
            axes.set_axisbelow(True)
            axes.grid(axis="x", visible=False)
            axes.margins(y=0.1)
        figure.suptitle(panels[first]["measured on"], fontsize=9, color="#555555")
        figure.legend(keys.values(), keys, loc="outside lower center", ncols=len(keys))
