"""The models that a script has sharded, and names for their tensors that are alike in every run."""

from collections.abc import Container, Iterable, Iterator
from weakref import WeakSet

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fsdp_impl._torch.modules import stored_parameters

_Site = tuple[nn.Module, str]


class Models:
    """The outermost sharded modules. Names in all but the first begin with its class and number."""

    def __init__(self) -> None:
        self.roots: list[nn.Module] = []
        self._at_rest: dict[_Site, Tensor] = {}
        self._ties: list[list[_Site]] = []
        self._left_alone: list[_Site] = []
        self._trained: WeakSet[nn.Module] = WeakSet()

    def note(self, modules: list[nn.Module], left_alone: Iterable[Tensor] = ()) -> None:
        """Before `modules` change: note their ties, and parameters that stay out of a unit."""
        sites: dict[int, list[_Site]] = {}
        for holder in dict.fromkeys(inner for module in modules for inner in module.modules()):
            for name, parameter in stored_parameters(holder).items():
                sites.setdefault(id(parameter), []).append((holder, name))
        self._ties += [tied for tied in sites.values() if len(tied) > 1 and tied not in self._ties]
        self._left_alone += [site for each in left_alone for site in sites.get(id(each), ())]

    def add(self, module: nn.Module) -> None:
        """Take on a module that has been sharded."""
        if self.root_of(module) is None:
            inside = set(module.modules())
            self.roots = [*(root for root in self.roots if root not in inside), module]
        for holder in module.modules():
            self._stored(holder)

    def note_trained(self, modules: Iterable[nn.Module], held: Container[int]) -> None:
        """Note the parts of `modules` that have a parameter whose id an optimizer has `held`."""
        for holder in (inner for module in modules for inner in module.modules()):
            if any(id(parameter) in held for parameter in stored_parameters(holder).values()):
                self._trained.add(holder)

    def put_trained_first(self) -> None:
        """A user knows its tensors by their plain names, though a teacher was sharded earlier."""
        self.roots.sort(key=lambda root: self._trained.isdisjoint(root.modules()))

    def root_of(self, module: nn.Module) -> nn.Module | None:
        """The model that `module` is a part of."""
        return next((r for r in self.roots if any(module is m for m in r.modules())), None)

    def name_of(self, module: nn.Module) -> str:
        """What to call a module of a model."""
        prefix = next(prefix for prefix, each in self._modules() if each is module)
        return prefix.removesuffix(".") or "model"

    def parameters(self, root: nn.Module | None = None) -> dict[str, Tensor]:
        """By every name, so that a tie that came apart shows."""
        return {
            prefix + name: parameter
            for prefix, holder in self._modules(root)
            for name, parameter in self._stored(holder).items()
        }

    def names(self) -> dict[int, list[str]]:
        """The names of each parameter, by its id."""
        names: dict[int, list[str]] = {}
        for name, parameter in self.parameters().items():
            names.setdefault(id(parameter), []).append(name)
        return names

    def buffers(self, root: nn.Module | None = None) -> dict[str, Tensor]:
        """By name."""
        return {
            prefix + name: buffer
            for prefix, holder in self._modules(root)
            for name, buffer in holder.named_buffers(recurse=False)
        }

    def earlier_ties(self) -> list[list[str]]:
        """The names that were one parameter at some time."""
        return list(map(self._named, self._ties))

    def left_alone(self) -> set[str]:
        """The names of the parameters that were kept out of their units."""
        return set(self._named(self._left_alone))

    def _named(self, sites: list[_Site]) -> list[str]:
        prefixes = {holder: prefix for prefix, holder in self._modules()} if sites else {}
        kept = [(holder, name) for holder, name in sites if name in stored_parameters(holder)]
        return [prefixes[holder] + name for holder, name in kept if holder in prefixes]

    def _modules(self, only: nn.Module | None = None) -> Iterator[tuple[str, nn.Module]]:
        for number, root in enumerate(self.roots, 1):
            if only is None or root is only:
                label = f"{type(root).__name__.removeprefix('FSDP')}#{number}" * (number > 1)
                for path, module in root.named_modules(prefix=label, remove_duplicate=False):
                    yield path and f"{path}.", module

    def _stored(self, holder: nn.Module) -> dict[str, Tensor]:
        """Its own parameters as the optimizer has them, also while it holds gathered weights."""
        stored = {}
        for name, now in stored_parameters(holder).items():
            last = self._at_rest.get((holder, name), now)
            resting = DTensor if isinstance(last, DTensor) else nn.Parameter
            stored[name] = self._at_rest[holder, name] = now if isinstance(now, resting) else last
        return stored
