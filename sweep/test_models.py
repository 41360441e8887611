"""Each model has exactly the verdict that is expected of it, and the manual says so."""

import pytest

from sweep import page
from sweep.architectures import architectures
from sweep.expected import BY_NAME, CASES
from sweep.hints import FIELDS, INPUTS
from sweep.judging import RIGHT
from sweep.running import verdicts

pytestmark = pytest.mark.cpu_only


@pytest.fixture(scope="module")
def found(request):
    """One launch for all the models that are selected."""
    items = [item for item in request.session.items if item.function is test_verdict]
    names = [item.callspec.params["name"] for item in items]
    return verdicts({name: CASES[name] for name in names})


@pytest.mark.timeout(0)  # the first waits for all; the launch has a limit for each
@pytest.mark.parametrize("name", CASES)
def test_verdict(found, name):
    verdict = found[name]
    kind, says = (BY_NAME[name].kind, BY_NAME[name].says) if name in BY_NAME else (RIGHT, "")
    assert verdict.kind == kind, verdict.stack or verdict.detail
    assert says in verdict.detail


def test_every_exception_and_hint_is_for_a_model_of_the_sweep():
    assert BY_NAME.keys() <= CASES.keys()
    types = {each.model_type for each in architectures().values()}
    assert {*FIELDS, *INPUTS} - types - CASES.keys() == set()


def test_the_page_is_current():
    stale = "it is stale: run `python -m sweep.page`"
    assert page.PAGE.read_text(encoding="utf-8") == page.current(), stale
