"""Replacing several files of a folder at one instant, under the names that they have.

    new/          the new files, whole
    plan          what is to change; while it exists, whoever finds it can finish the switch
    old/          hard links to the files that are replaced
    shown -> old  then -> new: the one rename that readers notice

These lie in the writer's `home`. For the time of the switch, each name in the folder is a symbolic
link that leads through `shown`.
"""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from fsdp_impl.errors import FSDPError
from fsdp_impl.state.disk import durable_file, sync

NEW, PLAN = "new", "plan"
_OLD, _SHOWN, _SCRATCH = "old", "shown", "scratch"


def plan(home: Path, new: Sequence[str], gone: Sequence[str], indexes: Sequence[str]) -> None:
    """Record the names that come and go. Readers find the other files by one of `indexes`."""
    with durable_file(home / _SCRATCH) as file:
        file.write(json.dumps([list(new), list(gone), list(indexes)]).encode())
    (home / _SCRATCH).replace(home / PLAN)
    sync(home)


def carry_out(home: Path, target: Path) -> None:
    """Do what is left of the plan, wherever an earlier try was cut short."""
    new, gone, indexes = json.loads((home / PLAN).read_bytes())
    if any(Path(name).name != name for name in (*new, *gone, *indexes)):
        raise FSDPError(f"{home / PLAN} is damaged: it names files outside {target}. Remove {home}")
    waiting = [name for name in new if (home / NEW / name).exists()]
    if len(changing := [*waiting, *gone]) > 1:
        try:
            _show_new(home, target, changing)
        except OSError:  # a file system without links: readers find no index until all is new
            for name in set(indexes).intersection(changing):
                (target / name).unlink(missing_ok=True)
            sync(target)
    for name in gone:
        (target / name).unlink(missing_ok=True)
    for name in sorted(waiting, key=lambda name: name in indexes):
        if name in indexes:
            sync(target)
        (home / NEW / name).replace(target / name)
    sync(target)
    (home / PLAN).unlink()


def _show_new(home: Path, target: Path, names: list[str]) -> None:
    shown = home / _SHOWN
    if shown.is_symlink() and os.readlink(shown) == NEW:
        return
    (home / _OLD).mkdir(exist_ok=True)
    _point(home, shown, _OLD)
    for name in names:
        if (target / name).exists() and not (home / _OLD / name).exists():
            os.link((target / name).resolve(), home / _OLD / name)
    sync(home / _OLD)
    sync(home)
    way = Path(os.path.relpath(home.resolve(), target.resolve()), _SHOWN)
    for name in names:
        _point(home, target / name, way / name)
    sync(target)
    _point(home, shown, NEW)
    sync(home)


def _point(home: Path, link: Path, to: Path | str) -> None:
    (home / _SCRATCH).unlink(missing_ok=True)
    os.symlink(to, home / _SCRATCH)
    (home / _SCRATCH).replace(link)
