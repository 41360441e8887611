"""The timeline model gives times that can be worked out by hand, and we lead FSDP2 in it."""

import pytest
import torch

from fsdp_impl.comm.mesh import DataMesh
from fsdp_impl.comm.settings import Sizes, settings_for
from fsdp_impl.harness.plan.rehearsal import fake_mesh
from fsdp_impl.harness.ranks import run_ranks
from fsdp_impl.harness.timeline.hardware import GIGABIT, GPU, GPUS, H100S, NETWORKS, Cluster, Host
from fsdp_impl.harness.timeline.recording import recording
from fsdp_impl.harness.timeline.replay import replay
from fsdp_impl.harness.timeline.trace import Collective, Cost, Group, Kernel, Record, Wait
from perf import timeline
from perf.timeline import FSDP2, OURS, Engine, Row

pytestmark = pytest.mark.cpu_only

# A byte takes a second in a kernel, on a link and on the network. Latencies vanish beside that.
TOY = Cluster(
    GPU("toy", 0, 1, 1, memory_rate=1.25, link_rate=1), network=1, gpus_a_host=2, channels=1
)
MIB, GIB = 1 << 20, 1 << 30
NEAR, NEAR_TOO, FAR = Group("a", 2, 1), Group("b", 2, 1), Group("c", 4, 1)


def kernel(stream, seconds):
    return Kernel(stream, Cost("add", seconds))


def gather(stream, group, seconds):
    return Collective(stream, "all-gather", group, (seconds,))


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


def test_the_device_waits_for_a_slow_host():
    trace = [kernel(0, 5), kernel(0, 1), kernel(0, 1), kernel(0, 1), gather(1, NEAR, 1)]
    slow = TOY._replace(host=Host(kernel=3, collective=2, tensor=1))
    assert replay(trace, slow).ends == pytest.approx([8, 9, 10, 13, 16], abs=1e-3)


def transfer(size, *sizes, stride=1, kind="all-gather", network="slow", channels=16):
    cluster = Cluster(GPUS["H100"], NETWORKS[network], channels=channels)
    return cluster.transfer(Collective(0, kind, Group("", size, stride), sizes))


def test_a_ring_pays_for_each_hop_and_shares_its_hosts_network():
    assert transfer(512, 1).latency == pytest.approx(1e-5 + 448 * 1e-6 + 63 * 2.7e-6)
    assert transfer(8, GIB)[1:] == (pytest.approx(GIB / 360e9), "link")
    assert transfer(16, GIB)[1:] == (pytest.approx(GIB / 47e9), "network")
    assert transfer(2, GIB, stride=8)[1:] == (pytest.approx(8 * GIB / 47e9), "network")


def test_without_a_ring_each_rank_crosses_the_network_by_itself():
    assert transfer(16, 47e9, kind="all-to-all").seconds == pytest.approx(8 * 8 / 15)


def test_the_bytes_that_leave_a_host():
    def leaving(size, stride, kind="all-gather"):
        return H100S.sent_by_host(Collective(0, kind, Group("", size, stride), (15,)))

    assert [leaving(8, 1), leaving(64, 1), leaving(8, 8)] == [0, 15, 8 * 15]
    assert leaving(16, 1, "all-to-all") == 8 * 8


@pytest.mark.parametrize(
    ("gigabytes", "trips"),
    [([12], 1), ([3, 3, 3, 3], 1), ([4, 4, 4], 2), ([9, 1, 1, 1], 3), ([8, 1, 1, 1, 1], 3)],
)
def test_a_call_makes_as_many_trips_as_its_busiest_channel(gigabytes, trips):
    call = transfer(8, *(each * GIB for each in gigabytes), channels=4)
    assert call.latency == pytest.approx(1e-5 + trips * 7 * 3.4e-6)
    assert call.seconds == pytest.approx(12 * GIB / 360e9)


def test_the_protocol_of_least_latency_is_capped_across_hosts():
    assert transfer(512, 8 * MIB, network="fast").seconds == pytest.approx(8 * MIB / 35e9)
    assert transfer(512, GIB, network="fast").seconds == pytest.approx(GIB / (0.92 * 360e9))


@pytest.mark.parametrize(("primitive", "buffers"), [("all_gather", 1), ("exchange", 10)])
def test_what_is_sent_point_to_point_is_not_reused_while_the_host_is_ahead(primitive, buffers):
    def body():
        mesh = DataMesh.of(fake_mesh((2,)))
        with recording() as recorder:
            wire, trace = settings_for(mesh).wire(mesh.groups[0], "fake"), recorder.start()
            for _ in range(10):
                buffer = torch.empty(1 << 28)
                args = [[buffer]] if primitive == "all_gather" else [[(1, buffer)], []]
                getattr(wire, primitive)(*args)[0].wait()
                del buffer, args
        cluster = Cluster(GPUS["H100"])
        return [replay(trace, cluster._replace(host=h)).peak for h in (Host(), Host(event=1))]

    [(host_ahead, host_behind)] = run_ranks(body, 1)
    assert (host_ahead, host_behind) == (buffers << 30, 1 << 30)


def model(*runs):
    return run_ranks(lambda: [timeline.model(*run) for run in runs], 1, timeout=300)[0]


def test_the_modelled_step_is_no_longer_or_larger_than_fsdp2s():
    rows = [
        Row((512,), blocks=4),
        Row((512,), blocks=8, checkpointing=True, apart=()),
        Row((8,), blocks=3, tokens=512),
        Row((8, 8), blocks=3, checkpointing=True, tokens=512),
        Row((64,), blocks=4, experts=True),
    ]
    results = model(*((row, engine) for row in rows for engine in (OURS, FSDP2)))
    for row, ours, theirs in zip(rows, results[::2], results[1::2], strict=True):
        assert ours.memory <= theirs.memory, row
        for cluster, seconds in ours.seconds.items():
            assert seconds <= theirs.seconds[cluster], (row, cluster)
        if row.mesh == (512,):
            assert ours.operations <= 1.1 * theirs.operations, row
            assert ours.kernels <= 1.1 * theirs.kernels, row


def test_no_pair_is_gathered_while_a_large_head_is_reduced():
    row = Row((512,), blocks=8, checkpointing=True, apart=("embedding", "head"))
    ours, theirs = model((row, OURS), (row, FSDP2))
    assert ours.memory <= theirs.memory


def test_paired_gathers_gain_3_percent_on_a_long_ring():
    row = Row((512,), blocks=16, tokens=512)
    paired, single = model((row, OURS), (row, Engine(ours=True, sizes=Sizes(paired=0))))
    assert single.seconds["fast", 16] >= 1.03 * paired.seconds["fast", 16]


def test_between_two_ranks_smaller_weights_repay_a_trip_of_their_own():
    def body():
        timeline.WIDTH, timeline.HIDDEN = 2048, 8192
        row = Row((2,), blocks=4, tokens=512, reduce_dtype=torch.bfloat16)
        return [timeline.model(row, each) for each in (OURS, Engine(True, sizes=Sizes(8 * MIB)))]

    [(alone, packed)] = run_ranks(body, 1)
    assert packed.seconds["fast", 16] >= 1.01 * alone.seconds["fast", 16]
    assert alone.memory <= packed.memory


def test_cutting_the_root_saves_3_percent_of_memory():
    row = Row((8,), blocks=4, checkpointing=True, apart=())
    cut, whole = model((row, OURS), (row, Engine(ours=True, sizes=Sizes(split=1 << 40))))
    assert whole.memory >= 1.03 * cut.memory


def test_a_second_group_hides_the_latency_of_a_long_ring():
    row = Row((512,), blocks=4)
    default, separate = model((row, OURS), (row, Engine(ours=True, separate_group=True)))
    assert separate.seconds["slow", 16] < 0.99 * default.seconds["slow", 16]


def test_kept_weights_are_a_quarter_faster_where_the_network_is_the_limit():
    row = Row((64,), blocks=4, microbatches=2)
    ours, theirs = model((row, Engine(ours=True, keep_gathered=4 << 30)), (row, FSDP2))
    assert theirs.seconds["slow", 16] >= 1.25 * ours.seconds["slow", 16]


def test_accumulating_across_hosts_crosses_the_network_once():
    row, networks = Row((64,), blocks=4, microbatches=4, no_sync=True), {100: 100 * GIGABIT}
    ours, theirs = model((row, OURS, networks), (row, FSDP2, networks))
    with torch.device("meta"):
        parameters = sum(param.numel() for param in timeline.Transformer(row).parameters())
    assert ours.sent_by_host == pytest.approx(6 * 7 / 8 * parameters, rel=0.01)
    assert theirs.seconds[100, 16] >= 2 * ours.seconds[100, 16]
    assert ours.memory <= theirs.memory


@pytest.mark.parametrize("mesh", [(8,), (64,), (8, 8)], ids=str)
def test_no_sync_is_no_longer_or_larger_than_fsdp2s(mesh):
    row = Row(mesh, blocks=4, tokens=512, microbatches=3, no_sync=True)
    ours, theirs = model((row, OURS), (row, FSDP2))
    assert ours.memory <= theirs.memory
    for cluster, seconds in ours.seconds.items():
        assert seconds <= theirs.seconds[cluster], cluster
