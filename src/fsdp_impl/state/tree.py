"""Nested containers of state, and the paths of their leaves."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

Path = tuple[Any, ...]


def _is_container(tree: Any) -> bool:
    return isinstance(tree, dict) or type(tree) in (list, tuple, deque)


def map_children(change: Callable[[Any, Any], Any], tree: Any) -> Any:
    """A container of the same type, with `change(key, child)` as children. A leaf is itself."""
    if isinstance(tree, dict):
        mapped = copy.copy(tree)
        for key, child in tree.items():
            mapped[key] = change(key, child)
        return mapped
    if not _is_container(tree):
        return tree
    items = [change(index, child) for index, child in enumerate(tree)]
    return deque(items, tree.maxlen) if isinstance(tree, deque) else type(tree)(items)


def map_leaves(change: Callable[[Path, Any], Any], tree: Any, path: Path = ()) -> Any:
    """A copy of `tree`, in containers of the same types, with `change(path, leaf)` as leaves."""
    if not _is_container(tree):
        return change(path, tree)
    return map_children(lambda key, child: map_leaves(change, child, (*path, key)), tree)


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if _is_container(tree):
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(value, (*path, key))
    else:
        yield path, tree


def contains(tree: Any, kind: type) -> bool:
    return any(isinstance(leaf, kind) for _, leaf in leaves(tree))


def grow(found: Iterable[tuple[Path, Any]]) -> dict[str, Any]:
    """The tree with these leaves, where a number in a path stands for a place in a list."""
    root: dict[Any, Any] = {}
    branches = [root]
    for path, leaf in found:
        node = root
        for step in path[:-1]:
            if step not in node:
                branches.append(node.setdefault(step, {}))
            node = node[step]
        node[path[-1]] = leaf
    made = {id(branch) for branch in branches}

    def with_lists(node: Any) -> Any:
        if id(node) not in made:
            return node
        if node and all(isinstance(step, int) for step in node):
            return [with_lists(node.get(index)) for index in range(max(node) + 1)]
        return {step: with_lists(child) for step, child in node.items()}

    return with_lists(root)


def dotted(path: Path) -> str:
    return ".".join(map(str, path))
