"""Ranks that share a card use the device's own backend, or gloo if a probe of that fails."""

import os
import re
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

from fsdp_impl.harness import ranks as launching
from fsdp_impl.harness.launch import devices, sharing
from fsdp_impl.harness.ranks import run_ranks
from gpu_suite.stages import ROOT

pytestmark = [pytest.mark.sim_only, pytest.mark.quick]


@pytest.fixture(autouse=True)
def one_card_and_no_probe_yet(monkeypatch):
    monkeypatch.setattr(devices, "count", lambda device: 1)
    monkeypatch.setenv(sharing.VARIABLE, "")


@pytest.fixture
def probes(monkeypatch):
    """A list that grows with each probe."""
    made, probe = [], launching._probe

    def counted(device):
        made.append(device)
        return probe(device)

    monkeypatch.setattr(launching, "_probe", counted)
    return made


def whereabouts():
    return dist.get_backend(), torch.accelerator.current_device_index(), os.environ["LOCAL_RANK"]


def test_a_backend_that_refuses_leaves_the_ranks_to_gloo_and_is_asked_once(
    ranks, monkeypatch, probes, capfd
):
    monkeypatch.setattr(sharing, "as_a_host", lambda rank: {"NCCL_HOSTID": "the same for all"})

    def body():
        dist.all_reduce(total := torch.ones(1, device="cpu"))
        return *whereabouts(), total.item()

    with pytest.warns(UserWarning, match=(reason := r"with simccl, rank \d died")):
        assert ranks(3, body) == [("gloo", 0, "0", 3)] * 3
    assert "Duplicate GPU detected" in capfd.readouterr().err
    assert ranks.native(4) == 1
    assert ranks(1, whereabouts) == [("simccl", 0, "0")]
    assert probes == ["sim"]

    program = "from fsdp_impl.harness.ranks import shared_card; print(shared_card('sim'))"
    child = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert re.match(f"gloo: {reason}", child.stdout)


def test_a_probe_that_hangs_is_given_up(monkeypatch):
    monkeypatch.setattr(sharing, "PROBE_SECONDS", 1)
    monkeypatch.setattr(sharing, "communicate", lambda device: time.sleep(600))
    with pytest.warns(UserWarning):
        assert launching.shared_card("sim") == ("gloo", "simccl did not answer within 1 s")


def test_ranks_with_a_card_each_need_no_probe_and_stay_on_one_host(monkeypatch, probes):
    monkeypatch.setattr(devices, "count", lambda device: 2)
    monkeypatch.delenv("NCCL_HOSTID", raising=False)
    assert run_ranks(os.getenv, 2, "NCCL_HOSTID", device="sim") == [None, None]
    assert probes == []


def test_the_variable_chooses_with_no_probe(monkeypatch, probes):
    def place():
        return os.environ["NCCL_HOSTID"], os.environ["NCCL_NET"], os.environ["LOCAL_RANK"]

    monkeypatch.setenv(sharing.VARIABLE, "simccl")
    hosts, nets, cards = zip(*run_ranks(place, 3, device="sim", join_group=False), strict=True)
    assert (len(set(hosts)), set(nets), set(cards)) == (3, {"Socket"}, {"0"})
    monkeypatch.setenv(sharing.VARIABLE, "gloo")
    assert run_ranks(dist.get_backend, 2, device="sim") == ["gloo"] * 2
    monkeypatch.setenv(sharing.VARIABLE, "mpi")
    with pytest.raises(ValueError, match="FSDP_IMPL_SHARED_CARD must be simccl or gloo"):
        run_ranks(int, 2, device="sim")
    assert probes == []


def test_a_backend_that_accepts_serves_any_number_of_ranks_and_is_asked_once(ranks, probes):
    def body():
        dist.all_reduce(total := torch.ones(1))
        return *whereabouts(), total.item()

    assert ranks(3, body) == [("simccl", 0, "0", 3)] * 3
    assert ranks.native(4) == 4
    assert probes == ["sim"]


def test_xdists_workers_start_with_the_probes_result(tmp_path, monkeypatch):
    monkeypatch.setenv("SIM_CARDS", "1")
    (tmp_path / "test_worker.py").write_text(
        f"import os\ndef test_it(): assert os.environ['{sharing.VARIABLE}'] == 'simccl'"
    )
    command = [sys.executable, "-m", "pytest", "-p", "conftest", "--device", "sim", "-n", "1"]
    done = subprocess.run([*command, tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
