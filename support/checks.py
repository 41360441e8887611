"""Many small tests in one launch of ranks, which takes longer than any of them."""

import functools
import traceback

import pytest

from support.engine import on_mesh


class Checks:
    """Decorates functions of a mesh. `test = checks.on(...)` makes each a test on those meshes."""

    def __init__(self):
        self._checks = {}

    def __call__(self, check):
        self._checks[check.__name__] = check
        return check

    def on(self, *shapes, slow=()):
        marked = [pytest.param(shape, marks=pytest.mark.slow) for shape in slow]

        @functools.cache
        def failures(session, ranks, shape):
            items = (item for item in session.items if getattr(item, "function", None) is test)
            selected = [item.callspec.params for item in items]
            checks = [self._checks[each["name"]] for each in selected if each["shape"] == shape]
            return on_mesh(ranks, shape, _run_each, checks, group_timeout=120)

        @pytest.mark.parametrize("name", self._checks)
        @pytest.mark.parametrize("shape", [*shapes, *marked], ids=lambda s: "x".join(map(str, s)))
        def test(request, ranks, shape, name):
            for rank, found in enumerate(failures(request.session, ranks, shape)):
                if name in found:
                    pytest.fail(f"on rank {rank}:\n{found[name]}", pytrace=False)

        return test


def _run_each(mesh, checks):
    failures = {}
    for check in checks:
        try:
            check(mesh)
        except (Exception, pytest.fail.Exception):
            failures[check.__name__] = traceback.format_exc()
    return failures
