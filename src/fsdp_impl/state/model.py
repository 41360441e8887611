"""A model's state under the names it has without wrappers, and the loading of such state."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fsdp_impl import quantised
from fsdp_impl._torch.checkpoint import EXTRA_STATE, WRAPPER_NAMES, compiled_original
from fsdp_impl.boxes import Stored, misfit, own_box, same_bits
from fsdp_impl.comm.team import Team
from fsdp_impl.errors import FSDPError, some
from fsdp_impl.model.unit import units_in
from fsdp_impl.state import unfilled
from fsdp_impl.state.shards import fill
from fsdp_impl.state.tree import leaves, map_leaves


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside DDP and `torch.compile`."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    original = compiled_original(model)
    return model if original is None else unwrap(original)


def clean(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)


def named_state(model: nn.Module) -> dict[str, Any]:
    """The live state; the names of a tied weight all lead to one object."""
    return {clean(name): value for name, value in unwrap(model).state_dict(keep_vars=True).items()}


def is_weight(name: str, value: Any) -> bool:
    """Parameters and buffers are filled in place; all else is handed to the module whole."""
    derived = name.rpartition(".")[2] == EXTRA_STATE or quantised.weight_of_scale(name)
    return isinstance(value, Tensor) and not derived


def frozen_names(state: Mapping[str, Any]) -> list[str]:
    """Those of the parameters that are not trained, and of their scales."""
    frozen = {n for n, v in state.items() if isinstance(v, nn.Parameter) and not v.requires_grad}
    return [name for name in state if name in frozen or quantised.weight_of_scale(name) in frozen]


def tie_groups(state: Mapping[str, Any]) -> list[list[str]]:
    """The names of each parameter and buffer."""
    groups: dict[int, list[str]] = {}
    for name, value in state.items():
        if is_weight(name, value):
            groups.setdefault(id(value), []).append(name)
    return list(groups.values())


def agreed_state(team: Team, task: str, model: nn.Module, *, filled: bool) -> dict[str, Any]:
    """The live state, once it is sure that all ranks speak of the same model."""
    with team.together(task):
        state = named_state(model)
        tensors = [(path[0], t) for path, t in leaves(state) if isinstance(t, Tensor)]
        if filled and (empty := [name for name, tensor in tensors if tensor.is_meta]):
            raise FSDPError(f"{some(empty)} are on the meta device and have no values yet")
        for _, tensor in tensors:
            own_box(tensor)
    outline = [
        f"{name} {tuple(value.shape)} {value.dtype}" if isinstance(value, DTensor) else name
        for name, value in state.items()
    ]
    for unit in units_in(model)[:1]:  # a model and its reference, say, have the same outline
        if unit.mesh.team.ranks == team.ranks:
            outline.append(f"unit number {unit.serial[0]}{', copied' * len(unit.serial[1:])}")
    team.insist_alike(task, "the model's state", outline)
    return state


class ModelLoad:
    """Loading in steps, so that everything that can fail comes before the first change."""

    def __init__(
        self,
        model: nn.Module,
        state: dict[str, Any],
        saved: Mapping[str, Any],
        left_out: Collection[str] = (),
    ) -> None:
        """Check `saved`, whose tensors are `Stored`, against `state` less what is `left_out`."""
        self._model = unwrap(model)
        saved = quantised.as_stored({clean(str(name)): value for name, value in saved.items()})
        left_out = {*left_out, *_unsaved_scales(state, saved)}
        self._state = {name: value for name, value in state.items() if name not in left_out}
        self._saved = {name: value for name, value in saved.items() if name not in left_out}
        loaded = set(map(id, self._state.values()))
        unloaded = {n: t for n, t in state.items() if is_weight(n, t) and id(t) not in loaded}
        if empty := [name for name, tensor in unloaded.items() if tensor.is_meta]:
            raise FSDPError(
                f"the frozen weights are left out, and {some(empty, 3)} have no values yet. Load "
                "the pretrained weights first"
            )
        self._groups = tie_groups(self._state)
        self._parts: dict[str, Tensor] = {}
        self._objects: dict[str, Any] = {}
        self._check()
        self._rebuilt = unfilled.rebuild_unsaved(self._model)

    def _check(self) -> None:
        weights = {name for group in self._groups for name in group}
        wanted = self._groups + [[name] for name in self._state if name not in weights]
        problems = []
        if missing := [names[0] for names in wanted if self._saved.keys().isdisjoint(names)]:
            problems.append(f"nothing was saved for {some(missing)}")
        if unexpected := [name for name in self._saved if name not in self._state]:
            problems.append(f"the model has no {some(unexpected)}")
        for name, value in self._saved.items():
            if name in weights and not isinstance(value, Stored):
                problems.append(f"{name!r} was saved as {type(value).__name__}, not as a tensor")
            elif name in weights and (problem := misfit(name, value, self._state[name])):
                problems.append(problem)
        if problems:
            raise FSDPError("; ".join(problems[:6]))

    def read(self) -> None:
        """Bring this rank's parts into host memory. All ranks read in the order of the save."""
        untied, place = [], {name: index for index, name in enumerate(self._saved)}
        for names in sorted(self._groups, key=lambda ns: min(place[n] for n in ns if n in place)):
            target = self._state[names[0]]
            sources = dict.fromkeys(self._saved[name] for name in names if name in self._saved)
            first, *others = [
                quantised.read_own_part(names[0], source, target) for source in sources
            ]
            self._parts[names[0]] = first
            if not all(same_bits(first, other) for other in others):
                untied.append(names)
        for name, value in sorted(self._state.items()):
            if not is_weight(name, value):
                self._objects[name] = read_whole(self._saved[name])
        if untied:
            raise FSDPError(f"{some(untied[0])} are one weight in the model but were saved unequal")

    def try_objects(self) -> None:
        """Hand modules their extra state, which their own code may refuse."""
        if self._objects:
            before = {name: copy.deepcopy(self._state[name]) for name in self._objects}
            self._state.update(before)
            self._hand_over(self._objects)

    def undo(self) -> None:
        """Give the modules their earlier extra state back."""
        if self._objects:
            self._hand_over({name: self._state[name] for name in self._objects})

    def apply(self) -> None:
        """Write the values that were read into the model."""
        unfilled.materialise(self._model, self._rebuilt)
        state = self._model.state_dict()
        for name in list(state):
            if clean(name) in self._parts:
                fill(state[name], self._parts.pop(clean(name)))
        # Copies each tensor onto itself, but runs the hooks of modules that derive their state.
        self._hand_over(self._objects, state)

    def _hand_over(self, objects: dict[str, Any], state: Any = None) -> None:
        state = self._model.state_dict() if state is None else state
        state.update({name: objects[clean(name)] for name in state if clean(name) in objects})
        quantised.load_unsharded_scales(self._model, state)
        self._model.load_state_dict(state)


def _unsaved_scales(state: Mapping[str, Any], saved: Mapping[str, Any]) -> list[str]:
    """FSDP2 saves 4-bit weights without their scales, and relies on those that the model has."""
    if any(map(quantised.weight_of_scale, saved)):
        return []
    return list(filter(quantised.weight_of_scale, state))


def read_whole(tree: Any) -> Any:
    return map_leaves(lambda _, leaf: leaf.whole() if isinstance(leaf, Stored) else leaf, tree)
