"""Modelled steps on H100s, against FSDP2. `--update-docs` writes the table of docs/timeline.md."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product, repeat
from pathlib import Path

import pytest
import torch

from fsdp_impl.harness.ranks import run_ranks
from fsdp_impl.harness.timeline.hardware import GIGABIT, NETWORKS
from perf import timeline
from perf.figures import markdown
from perf.timeline import CHANNELS, FSDP2, OURS, TUNED_FSDP2, TUNED_HSDP, Engine, Row

PAGE = Path(__file__).parents[1] / "docs" / "timeline.md"
MESHES = (8,), (64,), (512,), (8, 8)
ROWS = [
    Row(mesh, experts, checkpointing, 16 if experts else 32, tokens)
    for tokens, mesh, experts, checkpointing in product(
        (4096, 512), MESHES, (False, True), (False, True)
    )
]
SHOWN = (
    "8, dense",
    "8, dense, checkpointed",
    "8, dense, 512 tokens",
    "8, experts",
    "64, fast, dense",
    "64, slow, dense",
    "64, fast, experts, checkpointed",
    "512, fast, dense",
    "512, fast, dense, 512 tokens",
    "512, slow, dense",
    "512, fast, experts",
    "8x8, fast, dense",
    "8x8, slow, dense",
)
# With more blocks of experts, FSDP2's whole gradients would not fit on the GPU.
NO_SYNC_ROWS = [
    row._replace(microbatches=4, no_sync=True, blocks=6 if row.experts else 32) for row in ROWS
]
SHOWN_UNDER_NO_SYNC = [
    f"{name}, 4 microbatches"
    for name in (
        "8, dense",
        "8, dense, checkpointed",
        "8, dense, 512 tokens",
        "64, fast, dense",
        "64, fast, dense, 512 tokens",
        "512, fast, dense",
        "8x8, fast, dense",
    )
]


@pytest.mark.timeout(1800)
def test_no_row_is_behind_fsdp2(pytestconfig):
    table, behind = {}, []
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(model, ROWS, repeat([OURS, FSDP2, *TUNED_FSDP2])))
    for row, of in zip(ROWS, results, strict=True):
        ours, default, *_ = of.values()
        theirs = [of[engine] for engine in (FSDP2, *TUNED_FSDP2)]
        memory = ours.memory / min(each.memory for each in theirs)
        launches = ours.operations / default.operations, ours.kernels / default.kernels
        too_many = row.mesh == (512,) and max(launches) > 1.1
        for network in NETWORKS if row.mesh != (8,) else ["fast"]:
            seconds = ours.seconds[network, 16]
            lead = min(
                each.seconds[network, channels] / ours.seconds[network, channels]
                for each, channels in product(theirs, CHANNELS)
            )
            table[name := name_of(row, network)] = {
                "step, ms": f"{seconds * 1e3:.0f}",
                "speed / FSDP2's": f"{default.seconds[network, 16] / seconds:.3f}",
                "speed / tuned FSDP2's": f"{lead:.3f}",
                "peak / FSDP2's": f"{memory:.3f}",
                "NCCL operations": f"{ours.operations} / {default.operations}",
                "kernels": f"{ours.kernels} / {default.kernels}",
            }
            behind += [name] * (memory > 1 or too_many)
        for engine in FSDP2, *TUNED_FSDP2:
            # Deeper prefetching buys time with memory. A job that asks for it keeps its setters.
            rival = ours
            if engine.prefetch and not is_ahead(ours, of[engine]):
                (rival,) = model(row, [engine._replace(ours=True)]).values()
            behind += [(row, engine)] * (not is_ahead(rival, of[engine]))
    print(table_of(table))
    publish(pytestconfig, "rows", {name: table[name] for name in SHOWN})
    assert behind == []


def test_keep_gathered_is_a_quarter_faster_where_the_network_is_the_limit(pytestconfig):
    rows = [Row((64,), checkpointing=True, microbatches=count) for count in (1, 4)]
    half, whole = (Engine(ours=True, keep_gathered=gib << 30) for gib in (8, 16))
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(model, rows, [[FSDP2, OURS, half, whole]] * 2))
    table = {}
    for row, of in zip(rows, results, strict=True):
        table[name_of(row, "slow")] = {
            name: f"{of[FSDP2].seconds['slow', 16] / of[engine].seconds['slow', 16]:.2f}, "
            f"peak {of[engine].memory / 2**30:.1f} GiB"
            for name, engine in {"default": OURS, "8 GiB kept": half, "16 GiB kept": whole}.items()
        }
    publish(pytestconfig, "keep_gathered", table)
    for of in results:
        assert of[FSDP2].seconds["slow", 16] >= 1.25 * of[whole].seconds["slow", 16]


def test_accumulating_across_slow_networks_is_several_times_as_fast(pytestconfig):
    row, goals = Row((64,), microbatches=8, no_sync=True), {100: 3, 400: 1.5, 3200: 1}
    networks = {gigabits: gigabits * GIGABIT for gigabits in goals}
    engines = {"fsdp_impl": OURS, "FSDP2": FSDP2, "tuned HSDP": TUNED_HSDP}
    of = model(row, {*engines.values(), *TUNED_FSDP2}, networks)
    with torch.device("meta"):
        parameters = sum(param.numel() for param in timeline.Transformer(row).parameters())

    def cells(text_of):
        return {name: text_of(of[engine]) for name, engine in engines.items()}

    def speed(gigabits, modelled):
        seconds = modelled.seconds[gigabits, 16]
        return f"{seconds:.2f} s: {of[FSDP2].seconds[gigabits, 16] / seconds:.2f}"

    table = {f"{gigabits:,} Gbit/s a host": cells(partial(speed, gigabits)) for gigabits in goals}
    table["bytes a parameter"] = cells(lambda each: f"{each.sent_by_host / parameters:.2f}")
    table["peak"] = cells(lambda each: f"{each.memory / 2**30:.1f} GiB")
    publish(pytestconfig, "hosts", table)
    assert of[OURS].sent_by_host / parameters == pytest.approx(6 * 7 / 8, rel=0.01)
    for rival in FSDP2, *TUNED_FSDP2:
        assert of[OURS].memory <= of[rival].memory
        for (gigabits, channels), seconds in of[OURS].seconds.items():
            assert of[rival].seconds[gigabits, channels] >= goals[gigabits] * seconds


@pytest.mark.timeout(1800)
def test_no_row_is_behind_fsdp2_under_no_sync(pytestconfig):
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(model, NO_SYNC_ROWS, repeat([OURS, FSDP2])))
    table, behind = {}, []
    for row, of in zip(NO_SYNC_ROWS, results, strict=True):
        speed = of[FSDP2].seconds["fast", 16] / of[OURS].seconds["fast", 16]
        table[name := name_of(row, "fast")] = {
            "speed / FSDP2's": f"{speed:.3f}",
            "peak / FSDP2's": f"{of[OURS].memory / of[FSDP2].memory:.3f}",
        }
        behind += [name] * (not is_ahead(of[OURS], of[FSDP2]))
    print(table_of(table))
    publish(pytestconfig, "no_sync", {name: table[name] for name in SHOWN_UNDER_NO_SYNC})
    assert behind == []


def model(row, engines, networks=NETWORKS):
    def body():
        return {each: timeline.model(row, each, networks) for each in engines}

    return run_ranks(body, 1, timeout=900)[0]


def is_ahead(ours, theirs):
    quicker = all(seconds <= theirs.seconds[cluster] for cluster, seconds in ours.seconds.items())
    return quicker and ours.memory <= theirs.memory


def name_of(row, network):
    parts = ["x".join(map(str, row.mesh)), *[network] * (row.mesh != (8,))]
    parts += ["experts" if row.experts else "dense", *["checkpointed"] * row.checkpointing]
    parts += [f"{row.tokens} tokens"] * (row.tokens != 4096)
    return ", ".join(parts + [f"{row.microbatches} microbatches"] * (row.microbatches > 1))


def table_of(rows):
    return markdown({"rows": {row: {"cells": cells} for row, cells in rows.items()}})


def publish(config, name, table, path=PAGE):
    print(text := table_of(table))
    if config.getoption("--update-docs"):
        before, start, rest = path.read_text("utf-8").partition(f"<!-- figures: {name} -->\n")
        after = rest[rest.index("<!-- end -->") :]
        path.write_text(f"{before}{start}\n{text}\n\n{after}", "utf-8")
