"""The timeline model gives times that can be worked out by hand, and we lead FSDP2 in it."""

import pytest

from fsdp_impl.harness.ranks import run_ranks
from fsdp_impl.harness.timeline.hardware import GPU, GPUS, NETWORKS, Cluster
from fsdp_impl.harness.timeline.replay import replay
from fsdp_impl.harness.timeline.trace import Collective, Cost, Group, Kernel, Record, Wait
from perf import timeline
from perf.timeline import FSDP2, OURS, Engine, Row

pytestmark = pytest.mark.cpu_only

# A byte takes a second in a kernel, on a link and on the network. Latencies vanish beside that.
TOY = Cluster(GPU("toy", 0, 1, 1, memory_rate=1.25, link_rate=1), network=1, host=2)
NEAR, NEAR_TOO, FAR = Group("a", 2, 1), Group("b", 2, 1), Group("c", 4, 1)


def kernel(stream, seconds):
    return Kernel(stream, Cost("add", seconds))


def gather(stream, group, seconds):
    return Collective(stream, "all-gather", group, seconds, 1)


@pytest.mark.parametrize(
    ("trace", "ends"),
    [
        ([kernel(0, 2), kernel(1, 1), kernel(0, 3)], [2, 1, 5]),
        ([gather(1, NEAR, 4), Record(1, 7), kernel(0, 1), Wait(0, 7)], [4, 4, 1, 4]),
        ([kernel(1, 3), gather(1, NEAR, 1), gather(2, NEAR, 1)], [3, 4, 5]),
        ([gather(1, NEAR, 4), kernel(2, 1), gather(2, NEAR_TOO, 1)], [5, 1, 3]),
        ([gather(1, NEAR, 4), gather(2, FAR, 1)], [4, 1]),
    ],
    ids=["streams", "events", "a group's order", "a shared link", "link and network"],
)
def test_replay(trace, ends):
    assert replay(trace, TOY).ends == pytest.approx(ends, abs=1e-3)


def test_a_ring_pays_for_each_hop_and_shares_its_hosts_network():
    def transfer(size, stride, sent, tensors=1):
        call = Collective(0, "all-gather", Group("", size, stride), sent, tensors)
        return Cluster(GPUS["H100"], NETWORKS["slow"]).transfer(call)

    assert transfer(512, 1, 1).latency == pytest.approx(1e-5 + 448 * 0.6e-6 + 63 * 2.7e-6)
    assert transfer(512, 1, 1, 17).latency == pytest.approx(2 * transfer(512, 1, 1).latency - 1e-5)
    assert transfer(8, 1, 360e9)[1:] == (1, "link")
    assert transfer(16, 1, 47e9)[1:] == (1, "network")
    assert transfer(2, 8, 47e9)[1:] == (8, "network")


def model(*runs):
    return run_ranks(lambda: [timeline.model(*run) for run in runs], 1, timeout=300)[0]


def test_the_modelled_step_is_no_longer_or_larger_than_fsdp2s():
    rows = [
        Row((512,), blocks=4),
        Row((8, 8), blocks=3, checkpointing=True),
        Row((64,), blocks=2, experts=True),
    ]
    results = model(*((row, engine) for row in rows for engine in (OURS, FSDP2)))
    for row, ours, theirs in zip(rows, results[::2], results[1::2], strict=True):
        assert ours.memory <= theirs.memory, row
        for network in NETWORKS:
            assert ours.seconds[network] <= theirs.seconds[network], (row, network)


def test_paired_gathers_keep_up_with_fsdp2s_second_group():
    row = Row((1024,), blocks=16)
    ours, theirs = model((row, OURS), (row, Engine(ours=False, separate_group=True)))
    assert ours.seconds["slow"] <= theirs.seconds["slow"]
    assert ours.memory <= theirs.memory


def test_a_second_group_hides_the_latency_of_a_long_ring():
    row = Row((512,), blocks=4)
    default, separate = model((row, OURS), (row, Engine(ours=True, separate_group=True)))
    assert separate.seconds["slow"] < 0.99 * default.seconds["slow"]


def test_kept_weights_are_a_quarter_faster_where_the_network_is_the_limit():
    row = Row((64,), blocks=4, microbatches=2)
    ours, theirs = model((row, Engine(ours=True, keep_gathered=4 << 30)), (row, FSDP2))
    assert theirs.seconds["slow"] >= 1.25 * ours.seconds["slow"]
