"""A rank that waits long says for whom, and one that is left alone says how the other ended."""

import atexit
import logging
import os
import sys
import time
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from fsdp_impl import FSDPError
from fsdp_impl.comm.board import Board
from fsdp_impl.protocol import long_waits
from support import wires
from support.engine import LIKE_A_LARGE_MODEL, backward_both, batch, sharded_twins

pytestmark = pytest.mark.cpu_only  # on a device, the host waits only for control messages


class Bystander:
    """Lets a rank that stays away move the others' clocks on, and read their warnings."""

    def __init__(self, board):
        self._board, self._store = board, dist.distributed_c10d._get_default_store()
        own, handler = self._store.clone(), logging.Handler()  # a waiting rank may hold the first
        handler.emit = lambda record: own.set(f"warning {board.rank}", record.getMessage())
        logging.getLogger("fsdp_impl").addHandler(handler)
        long_waits._POLL_SECONDS = 0.02
        long_waits.time = SimpleNamespace(
            sleep=time.sleep, monotonic=lambda: time.monotonic() + own.add("seconds ahead", 0)
        )

    def hears(self, others, task):
        self._store.add("seconds ahead", 31)
        while not all(word.endswith(task) for word in self._board.read(others).values()):
            time.sleep(0.02)
        self._store.add("seconds ahead", 30)
        warnings = [self._store.get(f"warning {rank}").decode() for rank in others]
        self._store.add("seconds ahead", -61)
        assert all(self._store.delete_key(f"warning {rank}") for rank in others)
        return warnings


def test_it_names_the_absent_rank_and_the_unit(ranks):
    def body():
        wires.use_sizes(LIKE_A_LARGE_MODEL)
        model, plain = sharded_twins(reshard_after_forward=True)
        bystander, heard = Bystander(board := wires.channel_of(model).board), []
        if dist.get_rank() == 2:
            heard += bystander.hears([0, 1], "start a forward of Stack")
        backward_both(model, plain)
        if dist.get_rank() == 0:  # it has waited itself, which must not count any longer
            while board.read([0])[0].startswith("waits"):
                time.sleep(0.02)
            model.blocks[0].register_forward_hook(
                lambda *_: heard.extend(bystander.hears([1, 2], "gather blocks.2"))
            )
        model(batch(0))
        return heard

    in_a_unit, _, at_the_start = ranks(3, body)
    silent = "It waits for:\n  rank {}: no answer (dead, stalled or in other code)".format
    assert at_the_start == [
        f"Rank {rank} has waited 60 s to start a forward of Stack. {silent(2)}" for rank in (0, 1)
    ]
    assert in_a_unit == [
        f"Rank {rank} has waited 60 s to gather blocks.2. {silent(0)}" for rank in (1, 2)
    ]


@pytest.mark.parametrize(
    "ending, headline, statement",
    [
        ("finishes", "Some ranks have finished", "rank 1: has finished its program"),
        ("raises", "A rank died", "rank 1: has ended with KeyError('x')"),
        ("is killed", "A rank died", "rank 1: no answer"),
    ],
)
def test_a_rank_that_has_finished_is_told_from_one_that_died(ranks, ending, headline, statement):
    def body():
        model, plain = sharded_twins()
        backward_both(model, plain)
        if dist.get_rank() == 1:
            if ending == "raises":
                sys.last_value = KeyError("x")
            if ending != "is killed":
                atexit._run_exitfuncs()  # a test's rank is a fork, which would skip them
            os._exit(0)
        with pytest.raises(FSDPError) as caught:
            model(batch(0))
        return str(caught.value)

    message = ranks.outcomes(2, body)[0].value
    assert message.startswith(headline) and statement in message
    assert "rank 0: waited to start a forward of Stack" in message


def test_a_store_that_has_gone_with_its_host_is_asked_once(capfd):
    server = dist.TCPStore("127.0.0.1", 0, is_master=True)
    board = Board(dist.TCPStore("127.0.0.1", server.port), rank=1)
    del server
    assert "the store has gone" in board.read([0, 1])[0]
    capfd.readouterr()
    assert "the store has gone" in board.read([0, 1])[0]
    board.leave_last_word("has finished")
    assert capfd.readouterr().err == "", "torch logs a stack for each request that fails"
