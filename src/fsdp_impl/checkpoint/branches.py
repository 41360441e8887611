"""Finding the model and the optimizer in a checkpoint, under whatever keys its writer chose."""

from collections.abc import Collection, Iterator
from typing import Any

from fsdp_impl.boxes import Stored
from fsdp_impl.checkpoint.storage import unpickled
from fsdp_impl.errors import FSDPError, some
from fsdp_impl.state.model import clean
from fsdp_impl.state.tree import Path, dotted


def _branches(tree: dict[str, Any], path: Path = ()) -> Iterator[tuple[Path, dict[str, Any]]]:
    yield path, tree
    for key, child in tree.items():
        if isinstance(child, dict) and not _is_optimizer(tree):
            yield from _branches(child, (*path, key))


def _is_optimizer(branch: dict[str, Any]) -> bool:
    return any(key.partition(".")[0] == "param_groups" for key in branch)


def _only(paths: list[Path], what: str, usual: Collection[str]) -> Path:
    if len(paths) > 1:
        paths = [path for path in paths if path and path[-1] in usual] or paths
    if not paths:
        raise FSDPError(f"it holds no {what}")
    if len(paths) > 1:
        raise FSDPError(f"it holds more than one {what}: {some(map(dotted, paths))}")
    return paths[0]


def _take(tree: dict[str, Any], path: Path) -> dict[str, Any]:
    """Remove a branch, and its parents if that leaves them empty."""
    taken = _take(tree[path[0]], path[1:]) if len(path) > 1 else tree[path[0]]
    if len(path) == 1 or not tree[path[0]]:
        del tree[path[0]]
    return taken


def take_model(tree: dict[str, Any], names: Collection[str] | None) -> dict[str, Any]:
    """Remove the branch that shares most `names` with the model, or else looks most like one."""

    def belongs(key: str, value: Any) -> bool:
        if names is not None and clean(key) in names:
            return True
        return isinstance(value, Stored) and (names is None or "." in key)

    scores = {
        path: (
            sum(clean(key) in (names or ()) for key in branch),
            names is None and path[-1:] == ("model",),
            sum(belongs(*item) for item in branch.items()),
        )
        for path, branch in _branches(tree)
        if not _is_optimizer(branch)
    }
    best = max(scores.values(), default=())
    path = _only(
        [p for p, score in scores.items() if score == best and any(best)], "model", ["model"]
    )
    if path:
        return _take(tree, path)
    return {key: tree.pop(key) for key, value in list(tree.items()) if belongs(key, value)}


def take_optimizer(tree: dict[str, Any], groups: list[list[str]] | None) -> dict[str, Any] | None:
    """Remove the optimizer's state, and return it if the names in its `groups` are given."""
    paths = [path for path, branch in _branches(tree) if path and _is_optimizer(branch)]
    if groups is None:
        for path in paths:
            _take(tree, path)
        return None
    saved = unpickled(_take(tree, _only(paths, "optimizer state", ["optim", "optimizer"])))
    if "param_groups" in saved:
        return saved
    # torch's `flatten_optimizer_state_dict`: "state.NAME.KEY", and "param_groups.NAME.KEY".
    flat: dict[str, dict[str, dict[str, Any]]] = {"state": {}, "param_groups": {}}
    for key, value in saved.items():
        kind, _, rest = key.partition(".")
        name, _, setting = rest.rpartition(".")
        flat[kind].setdefault(name, {})[setting] = value
    settings = flat["param_groups"]
    if odd := settings.keys() ^ {name for names in groups for name in names}:
        raise FSDPError(f"the saved optimizer and this one differ in {some(sorted(odd))}")
    return {
        "state": flat["state"],
        "param_groups": [
            {**(settings[names[0]] if names else {}), "params": names} for names in groups
        ],
    }
