"""`check` catches every planted fault, and names the place and the cause."""

import pytest

from fsdp_impl.harness import CheckFailed, check
from support.planted import FAULTS

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_caught_and_placed(name):
    fault = FAULTS[name]
    with pytest.raises(CheckFailed) as caught:
        check(engine=fault.engine, **fault.options)
    message = str(caught.value)
    assert [words for words in fault.says if words not in message] == [], message
    assert "the job itself" not in message
