"""The gloo group for control messages connects few pairs, and finds its network by itself."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch.distributed as dist

from fsdp_impl import FSDPError
from fsdp_impl.comm.channel import Channel
from fsdp_impl.comm.mesh import DataMesh
from support.engine import backward_both, batch, on_mesh, sharded_twins

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="it counts sockets in /proc")


def open_sockets():
    return sum("socket" in str(path.resolve()) for path in Path("/proc/self/fd").iterdir())


@needs_linux
@pytest.mark.cpu_only
def test_a_rank_connects_only_to_those_that_it_talks_to(ranks):
    def body(mesh):
        os.environ["FSDP_IMPL_SHARED_MEMORY"] = "0"  # as between hosts
        # With this fan-out eight ranks show it: they talk at distances 1, 2 and 4.
        before, control = open_sockets(), Channel(DataMesh.of(mesh), fan_out=2)
        notes = control.exchange(mesh.get_rank(), "agree")
        assert notes == {rank: rank for rank in range(8)}
        opened = open_sockets() - before
        dist.barrier()  # a rank that returns closes its own
        return opened

    assert on_mesh(ranks, (8,), body) == [5 + 1] * 8  # and one that listens


@pytest.mark.quick
def test_a_wrong_interface_is_named_on_every_rank(ranks):
    def body():
        model, _ = sharded_twins()
        os.environ["GLOO_SOCKET_IFNAME"] = "no-such-card"
        with pytest.raises(FSDPError, match=r"cannot connect.*GLOO_SOCKET_IFNAME.*no-such-card"):
            model(batch(0))

    ranks(2, body)


@pytest.mark.quick
def test_a_static_graph_needs_no_connection(ranks):
    def body():
        os.environ["GLOO_SOCKET_IFNAME"] = "no-such-card"
        model, plain = sharded_twins()
        model.set_static_graph()
        backward_both(model, plain)
        return model.head.weight.grad is not None

    assert all(ranks(2, body))


SCRIPT = """
import datetime, os, sys, torch, torch.distributed as dist, fsdp_impl
dist.init_process_group("gloo", sys.argv[2], datetime.timedelta(seconds=20), 2, int(sys.argv[3]))
del os.environ["GLOO_SOCKET_IFNAME"]  # that group stands for NCCL's, which has been set up
model = fsdp_impl.fully_shard(torch.nn.Linear(2, 2))
model(torch.full((2,), 1.0 + dist.get_rank())).sum().backward()
fsdp_impl.save_checkpoint(sys.argv[1], model, asynchronous=True).result()
print("gradient", model.weight.grad.full_tensor().tolist(), flush=True)
"""


@contextmanager
def two_hosts():
    """Network namespaces, joined by one link, in which a host's name leads to loopback."""

    def ip(words):
        return subprocess.run(["ip", *words.split()], capture_output=True).returncode

    names = [f"fsdp-impl-{os.getpid()}-{number}" for number in (1, 2)]
    with ExitStack() as stack:
        for name in names:
            if not shutil.which("ip") or ip(f"netns add {name}"):
                pytest.skip("making network namespaces needs iproute2 and root")
            stack.callback(ip, f"netns delete {name}")
        assert not ip(f"-n {names[0]} link add fast0 type veth peer fast0 netns {names[1]}")
        for number, name in enumerate(names, 1):
            for step in f"address add 10.77.0.{number}/24 dev fast0", "link set fast0 up":
                assert not ip(f"-n {name} {step}")
            assert not ip(f"-n {name} link set lo up")
        yield names


@pytest.mark.cpu_only
@pytest.mark.parametrize("clue", ["the store's address", "NCCL's interface"])
def test_hosts_on_which_gloo_has_not_been_set_up(tmp_path, clue):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "fast0"}
    # As on Debian, the first host takes its own name for a loopback address.
    stores = ["tcp://127.0.1.1:29500", "tcp://10.77.0.1:29500"]
    if clue == "NCCL's interface":
        environment["NCCL_SOCKET_IFNAME"], stores = "slow,fast", [f"file://{tmp_path}/store"] * 2
    with two_hosts() as hosts, ExitStack() as stack:
        processes = []
        for rank, host in enumerate(hosts):
            command = ["ip", "netns", "exec", host, sys.executable, "-c", SCRIPT]
            command += [tmp_path / "saved", stores[rank], str(rank)]
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            processes.append(subprocess.Popen(command, env=environment, **options))
            stack.callback(processes[-1].kill)
        for output, _ in [process.communicate(timeout=200) for process in processes]:
            assert re.search(r"gradient \[\[1.5, 1.5\], \[1.5, 1.5\]\]", output), output
