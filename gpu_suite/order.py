"""A pytest plugin that runs the most telling tests first, and spreads them over xdist's workers.

Tests are dealt out in bundles. A bundle is one test, or those that share a costly fixture. Each
kind of test has its first bundle run before any has its second, so a run that is cut off has
touched them all. Outside the core, each file is a kind.
"""

from collections import defaultdict
from itertools import zip_longest

import pytest

from gpu_suite.core import CORE


def pytest_addoption(parser):
    parser.addoption("--part", choices=("core", "rest", "all"), default="all")


def pytest_configure(config):
    config.option.loadscopereorder = False  # or xdist would start with the largest bundles


def pytest_itemcollected(item):
    if item.config.pluginmanager.hasplugin("xdist") and (bundle := _shared_bundle(item)):
        item.add_marker(pytest.mark.xdist_group(bundle))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    part, kinds, left_out = config.getoption("--part"), defaultdict(dict), []
    for item in items:
        place = _place_in_core(item)
        if part == ("rest" if place < len(CORE) else "core"):
            left_out.append(item)
        else:
            bundles = kinds[place, _file(item)]
            bundles.setdefault(_shared_bundle(item) or item.nodeid, []).append(item)
    config.hook.pytest_deselected(items=left_out)
    turns = zip_longest(*(kinds[kind].values() for kind in sorted(kinds)), fillvalue=[])
    items[:] = [item for turn in turns for bundle in turn for item in bundle]


def _file(item):
    return item.nodeid.partition("::")[0]


def _place_in_core(item):
    """`len(CORE)` for a test of the rest."""
    for place, (file, words) in enumerate(CORE):
        if _file(item) == file and words in item.name and not item.get_closest_marker("slow"):
            return place
    return len(CORE)


def _shared_bundle(item):
    """A name for the tests of a file that use its fixtures with the same parameters, or None."""
    fixtures = item._fixtureinfo.name2fixturedefs
    shared = [name for name, each in fixtures.items() if each[-1].scope in ("module", "class")]
    if not shared:
        return None
    indices = item.callspec.indices if hasattr(item, "callspec") else {}
    return "-".join([_file(item), *(str(indices[name]) for name in shared if name in indices)])
