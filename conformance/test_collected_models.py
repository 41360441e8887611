"""A model that the garbage collector takes does not disturb the others."""

import gc

from fsdp_impl import full_state_dict
from fsdp_impl.resting import running
from support.engine import batch, sharded_twins


def test_it_may_go_while_the_engine_looks_through_all_models(ranks):
    def body():
        gone, (model, plain) = sharded_twins()[0], sharded_twins()
        gone(batch(0)).sum().backward()
        [in_hand] = running.models  # as a loop over them has
        del gone
        gc.collect()
        assert set(full_state_dict(model)) <= set(plain.state_dict())
        del in_hand
        gc.collect()
        assert not running.models

    ranks(2, body)
