"""The rank runner answers however its ranks end, and leaves no process behind."""

import os
import platform
import resource
import signal
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from fsdp_impl._torch.distributed import group_timeout
from fsdp_impl.comm import buffers
from fsdp_impl.harness._torch.training import adapt_to_shared_card
from fsdp_impl.harness.launch.heap import reuse_freed_memory
from fsdp_impl.harness.ranks import RankError, rank_outcomes, report, run_ranks

pytestmark = pytest.mark.cpu_only


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


def assert_all_end(pids):
    deadline = time.monotonic() + 60
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_closures_and_arguments_reach_a_working_group(ranks):
    offset = 100

    def add_up(scale, *, power):
        value = torch.tensor(float(dist.get_rank() + 1))
        dist.all_reduce(value)
        return dist.get_rank(), offset + scale * value.item() ** power

    assert ranks(3, add_up, 2, power=2) == [(0, 172), (1, 172), (2, 172)]


def test_ranks_inherit_the_callers_present_state(tmp_path, monkeypatch, capfd):
    run_ranks(int, 1)  # the server starts before the changes
    (tmp_path / "made_late.py").write_text("VALUE = 7")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SET_LATE", "yes")

    def look():
        print("from a rank")
        value = __import__("made_late").VALUE
        return value, os.getcwd(), os.environ["SET_LATE"], torch.get_num_threads()

    assert run_ranks(look, 1) == [(7, str(tmp_path), "yes", 1)]
    assert "from a rank" in capfd.readouterr().out


def fail_on_rank_one(how):
    report(os.getpid())
    dist.barrier()
    if dist.get_rank() == 1:
        how()
    dist.barrier()


def test_a_raise_gives_its_traceback_and_the_others_stacks():
    pids = []
    with pytest.raises(RankError, match="rank 1 raised ZeroDivisionError") as caught:
        run_ranks(fail_on_rank_one, 2, lambda: 1 / 0, on_report=lambda _, pid: pids.append(pid))
    assert isinstance(caught.value.first.error, ZeroDivisionError)
    assert "lambda: 1 / 0" in caught.value.first.stack
    assert all("fail_on_rank_one" in outcome.stack for outcome in caught.value.outcomes)
    assert len(pids) == 2 and not any(map(is_running, pids))


def test_an_abort_is_named_before_the_errors_it_causes():
    with pytest.raises(RankError, match=r"^rank 1 died \(Abort") as caught:
        run_ranks(fail_on_rank_one, 3, os.abort)
    assert caught.value.first.exit_code == -signal.SIGABRT
    assert "fail_on_rank_one" in caught.value.first.stack


def test_a_stall_gives_every_stack():
    def sleep_for_ever():
        time.sleep(1e6)

    with pytest.raises(RankError, match="stalled") as caught:
        run_ranks(fail_on_rank_one, 2, sleep_for_ever, timeout=4)
    waiting, sleeping = caught.value.outcomes
    assert "barrier" in waiting.stack and "sleep_for_ever" in sleeping.stack


def test_outcomes_show_what_the_survivors_do():
    survivor, killed = rank_outcomes(fail_on_rank_one, 2, lambda: os.kill(os.getpid(), 9))
    assert (survivor.status, killed.status, killed.exit_code) == ("raised", "died", -9)


def test_the_group_can_time_out_first():
    def wait_alone():
        if dist.get_rank() == 0:
            dist.barrier()

    waiter, other = rank_outcomes(wait_alone, 2, group_timeout=3)
    assert "Timed out" in waiter.summary and other.status == "returned"


def test_what_a_rank_started_ends_with_it():
    assert_all_end(run_ranks(lambda: subprocess.Popen(["sleep", "600"]).pid, 1))


def test_ranks_end_with_what_the_caller_does_meanwhile(tmp_path):
    def wait_for_ever():
        (tmp_path / f"{os.getpid()}").touch()
        time.sleep(1e6)

    def interrupt(rank, value):
        raise KeyboardInterrupt

    def interrupt_other_ranks():
        while not any(tmp_path.iterdir()):
            time.sleep(0.01)
        run_ranks(fail_on_rank_one, 2, int, on_report=interrupt)

    with pytest.raises(KeyboardInterrupt) as caught:
        run_ranks(wait_for_ever, 1, meanwhile=interrupt_other_ranks)
    assert len(caught.value.outcomes) == 2
    assert not is_running(next(tmp_path.iterdir()).name)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's heap")
def test_a_rank_that_reuses_memory_keeps_it_and_spares_a_limited_address_space():
    def pages():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[0])

    def grow():
        if resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_AS, (2**46, 2**46))
        before = pages()
        reuse_freed_memory()
        reserved = pages() - before
        buffers.empty(1, torch.float32, torch.device("cpu"))  # which tunes malloc, if no one has
        torch.empty(2**29, dtype=torch.uint8)
        return reserved, pages() - before

    [(reserved, kept)] = run_ranks(grow, 1)
    assert reserved < 400e6 / resource.getpagesize() < kept


def test_a_result_that_cannot_be_pickled_is_an_error():
    with pytest.raises(RankError, match="pickle"):
        run_ranks(lambda: (x for x in ()), 1)


UNGUARDED_SCRIPT = """
import os, time
from fsdp_impl.harness.ranks import report, run_ranks

def wait_for_ever():
    report(f"{os.getpid()} {os.getppid()} {os.getsid(0)}")
    time.sleep(1e6)

try:
    run_ranks(wait_for_ever, 2, on_report=lambda rank, pids: print(pids, flush=True))
except KeyboardInterrupt as interrupt:
    print(all("wait_for_ever" in rank.stack for rank in interrupt.outcomes), flush=True)
run_ranks(wait_for_ever, 2, on_report=lambda rank, pids: print(pids, flush=True))
"""


def test_neither_ctrl_c_nor_a_killed_caller_leaves_a_process(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import signal; signal.signal(2, signal.default_int_handler)" + UNGUARDED_SCRIPT
    )
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as caller:
        try:
            first = [caller.stdout.readline().split() for _ in range(2)]
            caller.send_signal(signal.SIGINT)
            assert caller.stdout.readline() == "True\n"
            assert not any(is_running(pids[0]) for pids in first)
            second = [caller.stdout.readline().split() for _ in range(2)]
        finally:
            caller.kill()
    assert_all_end(second[0] + second[1])


@pytest.mark.cpu_only
def test_the_all_gather_for_a_shared_card_gives_torchs_result(ranks):
    def body():
        whole = torch.arange(10.0).view(5, 2)
        adapt_to_shared_card(timedelta(seconds=77), dispatch_key="CPU")
        mesh = init_device_mesh("cpu", (3,))
        assert torch.equal(distribute_tensor(whole, mesh, [Shard(0)]).full_tensor(), whole)
        return group_timeout(dist.new_group(), whole.device)

    assert ranks(3, body) == [timedelta(seconds=77)] * 3
