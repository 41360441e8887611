"""Modelled steps on H100s, against FSDP2. `--update-docs` writes the table of docs/timeline.md."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product, repeat
from pathlib import Path

from fsdp_impl.harness.ranks import run_ranks
from fsdp_impl.harness.timeline.hardware import NETWORKS
from perf import timeline
from perf.figures import markdown
from perf.timeline import FSDP2, OURS, TUNED_FSDP2, Engine, Row

PAGE = Path(__file__).parents[1] / "docs" / "timeline.md"
MESHES = (8,), (64,), (512,), (8, 8)
ROWS = [
    Row(mesh, experts, checkpointing, blocks=16 if experts else 32)
    for mesh, experts, checkpointing in product(MESHES, (False, True), (False, True))
]


def test_no_row_is_behind_fsdp2(pytestconfig):
    table, behind = {}, []
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(model, ROWS, repeat([OURS, FSDP2, *TUNED_FSDP2])))
    for row, of in zip(ROWS, results, strict=True):
        for network in NETWORKS if row.mesh != (8,) else ["fast"]:
            seconds = {engine: each.seconds[network] for engine, each in of.items()}
            tuned = min(seconds[engine] for engine in (FSDP2, *TUNED_FSDP2))
            memory = of[OURS].memory / min(of[e].memory for e in (FSDP2, *TUNED_FSDP2))
            table[name := name_of(row, network)] = {
                "step, ms": f"{seconds[OURS] * 1e3:.0f}",
                "speed / FSDP2's": f"{seconds[FSDP2] / seconds[OURS]:.3f}",
                "speed / tuned FSDP2's": f"{tuned / seconds[OURS]:.3f}",
                "peak, GiB": f"{of[OURS].memory / 2**30:.1f}",
                "peak / FSDP2's": f"{memory:.3f}",
            }
            behind += [name] * (seconds[OURS] > tuned or memory > 1)
    publish(pytestconfig, "rows", table)
    assert behind == []


def test_keep_gathered_is_a_quarter_faster_where_the_network_is_the_limit(pytestconfig):
    rows = [Row((64,), checkpointing=True, microbatches=count) for count in (1, 4)]
    half, whole = (Engine(ours=True, keep_gathered=gib << 30) for gib in (8, 16))
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(model, rows, [[FSDP2, OURS, half, whole]] * 2))
    table = {}
    for row, of in zip(rows, results, strict=True):
        table[name_of(row, "slow")] = {
            name: f"{of[FSDP2].seconds['slow'] / of[engine].seconds['slow']:.2f}, "
            f"peak {of[engine].memory / 2**30:.1f} GiB"
            for name, engine in {"default": OURS, "8 GiB kept": half, "16 GiB kept": whole}.items()
        }
    publish(pytestconfig, "keep_gathered", table)
    for of in results:
        assert of[FSDP2].seconds["slow"] >= 1.25 * of[whole].seconds["slow"]


def model(row, engines):
    return run_ranks(lambda: {each: timeline.model(row, each) for each in engines}, 1, timeout=900)[
        0
    ]


def name_of(row, network):
    parts = ["x".join(map(str, row.mesh)), *[network] * (row.mesh != (8,))]
    parts += ["experts" if row.experts else "dense", *["checkpointed"] * row.checkpointing]
    return ", ".join(parts + [f"{row.microbatches} microbatches"] * (row.microbatches > 1))


def publish(config, name, table, path=PAGE):
    text = markdown({"rows": {row: {"cells": cells} for row, cells in table.items()}})
    print(text)
    if config.getoption("--update-docs"):
        before, start, rest = path.read_text("utf-8").partition(f"<!-- figures: {name} -->\n")
        after = rest[rest.index("<!-- end -->") :]
        path.write_text(f"{before}{start}\n{text}\n\n{after}", "utf-8")
