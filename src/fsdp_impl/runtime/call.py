"""A call into a unit: its modules hold gathered weights for as long as the call lasts."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor, nn

from fsdp_impl import each, quantised
from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.composable import is_checkpointed
from fsdp_impl.errors import FSDPError
from fsdp_impl.model.bucket import Bucket
from fsdp_impl.model.index import Holder
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.model.table import holds_shards
from fsdp_impl.model.unit import Unit, copied_along, unit_of, units_in
from fsdp_impl.model.weight import FreedWeight, Weight, at_rest
from fsdp_impl.nested import Copied, replace_tensors, write_back
from fsdp_impl.precision import cast_floats
from fsdp_impl.report.steps import reporter
from fsdp_impl.runtime import lockstep, outputs, roots
from fsdp_impl.runtime.passes import Passes
from fsdp_impl.runtime.saved import SavedWeights

watched: dict[Unit, Callable[..., UnitCall]] = {}  # what makes their calls under a memory tracker


@internals.frame_outside_compiler
def run_unit(
    unit: Unit,
    module: nn.Module,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    called: bool = False,
) -> Any:
    """Run `function` inside `unit`. `called` is False for a method or a submodule of it."""
    if internals.is_recording_a_graph():
        _require_unsharded(unit)
        return function(*args, **kwargs)
    # Threads take turns with a root. A backward's thread is working for the one whose turn it is.
    takes_turn = called and unit.parent is None and internals.graph_task() is None
    with unit.turn if takes_turn else nullcontext():
        call = watched.get(unit, UnitCall)(unit, module, called, (args, kwargs))
        try:
            args, kwargs = call.enter(args, kwargs)
            output = function(*args, **kwargs)
        except BaseException:
            call.abandon()
            raise
        return call.leave(output)


def _require_unsharded(unit: Unit) -> None:
    passes = roots.passes_of(unit)
    if passes is None or unit not in passes.views.solo_units:
        raise FSDPError(
            "torch.export and jit.trace need whole weights. Call them inside "
            "fsdp_impl.unsharded(model), which every rank must enter."
        )


def current_passes(unit: Unit) -> Passes:
    """The passes for the model as it stands now, with an entry on each of its submodules."""
    before, passes = roots.passes_of(unit), roots.up_to_date(unit)
    for inner, modules in passes.structure.index.modules.items() if passes is not before else ():
        add_submodule_entries(inner, modules)
    if unit not in passes.structure.number_of:  # it has been taken out of its model
        unit.parent = None
        return current_passes(unit)
    return passes


class UnitCall:
    """One call into a unit. One from outside the model opens a forward, and closes it."""

    @internals.outside_compiler
    def __init__(self, unit: Unit, module: nn.Module, called: bool, inputs: Any) -> None:
        self._unit, self._module, self._called = unit, module, called
        self._grad_enabled = torch.is_grad_enabled()
        passes = roots.passes_of(unit)
        is_outside = passes is None or not passes.computing
        self._is_in_loss = (
            is_outside and passes is not None and _is_left_whole(passes, unit, module)
        )
        self._opens_pass = is_outside and not self._is_in_loss
        self._passes = passes = passes if passes and not self._opens_pass else current_passes(unit)
        self._hooks: SavedWeights | None = None
        self._holders: list[Holder] = []
        self._shown: list[dict[str, Any]] = []  # the parameters that each of them has now
        self._as_shown = self._shown  # and as they were given
        self._recurrent: list[Any] = []
        self._at_rest: list[tuple[dict[str, Any], str, Any]] = []  # modules' attributes to put back
        self._buckets: list[Bucket] = []
        self._copied: list[Copied] = []  # containers among the arguments
        self._was_active, self._began = unit.active, passes.residency.clock + 1
        if self._opens_pass:
            with internals.bookkeeping():
                if reporter.is_wanted or passes.channel.heard[0]:
                    trained_on = inputs if self._grad_enabled else None
                    reporter.note_forward(passes.structure, passes.channel, trained_on)
                passes.begin_forward(unit, self._grad_enabled, inputs)
        passes.count_call(1)
        self._counted = True

    @internals.outside_compiler
    def enter(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Give the unit's modules their weights. Returns the arguments, moved and cast."""
        unit, passes, precision = self._unit, self._passes, self._unit.precision
        if not unit.active:
            name = passes.structure.index.names[unit]
            with internals.bookkeeping(), internals.profiled("unit", name):
                passes.enter_in_backward(unit)
                self._show(self._gather())
            unit.active = True
        self._push_hooks()
        is_root = unit.parent is None and self._module in unit.modules
        # A caller that goes by an offloaded parameter's device has put them on the host.
        if passes.home.stream is not None and (is_root or (self._opens_pass and unit.offload)):
            device = passes.structure.device
            args, kwargs = replace_tensors(
                (args, kwargs), lambda t: t.device != device, lambda t: t.to(device), self._copied
            )
        at_root = precision.cast_root_forward_inputs and unit.parent is None
        wanted = precision.cast_forward_inputs or at_root
        if wanted and precision.param_dtype and self._module in unit.modules:
            return cast_floats((args, kwargs), precision.param_dtype, self._copied)
        return args, kwargs

    @internals.outside_compiler
    def leave(self, output: Any) -> Any:
        """Put the modules back at rest. Returns the output, cast."""
        unit, passes = self._unit, self._passes
        is_last = self._module is unit.modules[-1]
        try:
            self._keep_assignments()
            if self._copied:
                write_back(self._copied)
            if self._opens_pass and type(output) is not Tensor:
                output = self._with_aliases_for_weights(output)
            buckets = self._undo()
            if is_last and not passes.recomputing:
                for bucket in buckets:
                    if bucket.units[-1] is unit:
                        passes.residency.reshard_after_forward(bucket)
            if in_step := [bucket for bucket in buckets if bucket.kind.in_lockstep]:
                lockstep.hook_output(passes, in_step, self._began, output)
            if buckets and self._grad_enabled and passes.residency.saving:
                hook = partial(
                    _enter_from_output, passes, unit, buckets, (self._began, passes.residency.clock)
                )
                for node in outputs.nodes_of(output):
                    node.register_prehook(hook)
        except BaseException:
            self.abandon()
            raise
        if self._opens_pass:
            with internals.bookkeeping():
                output = passes.end_forward(output, self._grad_enabled)
        return self._cast(output)

    def _with_aliases_for_weights(self, output: Any) -> Any:
        """A weight that the model returns must keep its memory, as the root's do for a backward."""

        def would_be_freed(tensor: Tensor) -> bool:
            if not isinstance(tensor, Weight):
                return False
            param = self._passes.structure.index.params.get(id(tensor.slot.dtensor))
            is_kept = param and self._grad_enabled and param.unit is self._passes.structure.root
            return type(tensor) is FreedWeight or not is_kept

        return replace_tensors(output, would_be_freed, lambda weight: weight.view_as(weight))

    def _cast(self, output: Any) -> Any:
        """A list's last module may never run. Then what leaves the model is cast instead."""
        unit, passes, precision = self._unit, self._passes, self._unit.precision
        if precision.output_dtype and self._module in unit.modules:
            # Unless the next module casts it back, that one needs it as it is.
            if self._module is unit.modules[-1] or precision.cast_forward_inputs:
                passes.unfinished = None if passes.unfinished is unit else passes.unfinished
                output = cast_floats(output, precision.output_dtype)
            elif not passes.recomputing:
                passes.unfinished = unit
        if self._opens_pass and (unfinished := passes.unfinished):
            passes.unfinished = None
            if unfinished is unit or not precision.output_dtype:
                output = cast_floats(output, cast(torch.dtype, unfinished.precision.output_dtype))
        return output

    @internals.outside_compiler
    def abandon(self) -> None:
        """Put the modules back at rest after an exception."""
        self._undo()
        if self._opens_pass:
            self._passes.abandon()

    def _gather(self) -> dict[ShardedParam, Tensor]:
        residency, parts = self._passes.residency, self._passes.structure.parts_of[self._unit]
        if self._is_in_loss:
            return {p: self._passes.lender.weight_of(p) for part in parts for p in part.params}
        self._buckets = [part.bucket for part in parts]
        residency.enter(self._buckets)  # first, or fetching one would evict another
        found = [residency.weights(part, self._grad_enabled) for part in parts]
        return found[0] if len(found) == 1 else dict(chain(*map(dict.items, found)))

    def _show(self, weights: dict[ShardedParam, Tensor]) -> None:
        index = self._passes.structure.index
        self._holders = holders = index.holders[self._unit]
        self._shown = [dict.copy(holder.table) for holder in holders]
        for holder, shown in zip(holders, self._shown, strict=True):
            for name, param in holder.params.items():
                if shown.get(name) is param.dtensor:  # or a caller has swapped it for this call
                    shown[name] = weights[param]
            state = holder.module.__dict__
            self._at_rest.append((state, internals.PARAMETERS, state[internals.PARAMETERS]))
            state[internals.PARAMETERS] = shown
        self._as_shown = list(map(dict.copy, self._shown))
        self._recurrent = index.recurrent_layers.get(self._unit, [])
        for layer in self._recurrent:
            internals.refresh_rnn(layer)
        for state in map(vars, index.modules[self._unit]):
            if type(state.get(internals.CALL)) is SubmoduleEntry:
                self._at_rest.append((state, internals.CALL, state.pop(internals.CALL)))
                if type(entry := state.get(internals.COMPILED_CALL)) is SubmoduleEntry:
                    self._at_rest.append((state, internals.COMPILED_CALL, entry))
                    state[internals.COMPILED_CALL] = entry.replaces

    def _push_hooks(self) -> None:
        """A checkpoint counts what is saved, so a recomputation must get the same hooks.

        Calls of a unit are repeated as calls. Other ways in may lead into a running unit the
        first time and into a resting one the second, so under foreign hooks they add none.
        """
        if self._is_in_loss or not (
            torch.is_grad_enabled() and internals.saved_tensor_hooks_allowed()
        ):
            return
        if self._called and self._passes.recomputing and is_checkpointed(self._module):
            return  # the first time, its checkpoint began inside this call
        enclosing = internals.current_saved_tensor_hooks()
        if enclosing is None:
            wanted = self._passes.residency.saving
        else:
            owner = getattr(enclosing[0], "__self__", None)
            ours = isinstance(owner, SavedWeights)
            wanted = getattr(owner, "passes", None) is not self._passes if ours else self._called
        if wanted:
            if enclosing is not None:
                self._passes.residency.index_all()
            self._hooks = SavedWeights(self._passes, enclosing)
            self._hooks.__enter__()

    def _keep_assignments(self) -> None:
        """A forward may give its weights other names, and frozen ones new values, but no more."""
        if _hold_the_same(self._shown, self._as_shown):
            return
        for holder, shown, before in zip(self._holders, self._shown, self._as_shown, strict=True):
            if _hold_the_same([shown], [before]):
                continue
            for name, old in before.items():
                if _renews(shown.get(name), old):
                    old.data, old.slot.replaced, shown[name] = shown[name], True, old
                elif quantised.is_same_packed(shown.get(name), old):
                    shown[name] = old
            stored = {name: at_rest(value) for name, value in shown.items()}
            known = {*map(id, before.values()), *self._passes.structure.index.params, id(None)}
            if not known.issuperset(map(id, stored.values())) or holder.table.keys() - stored:
                name = holder.prefix.removesuffix(".") or self._passes.structure.name
                raise FSDPError(
                    f"The forward of {name} added or replaced a parameter. Create all "
                    "parameters before sharding."
                )
            new_ties = [name for name in stored if shown[name] is not before.get(name)]
            holder.table.update({n: stored[n] for n in new_ties if stored[n] is not shown[n]})

    def _undo(self) -> list[Bucket]:
        """Put the modules back at rest, once. Returns the buckets that they were using."""
        if self._hooks is not None:
            self._hooks.__exit__()
        for state, name, value in self._at_rest:
            state[name] = value
        for layer in self._recurrent:
            internals.refresh_rnn(layer)
        buckets = self._buckets
        self._passes.residency.leave(buckets)
        self._unit.active = self._was_active
        self._passes.count_call(-self._counted)
        self._hooks, self._holders, self._at_rest, self._buckets = None, [], [], []
        self._shown = self._as_shown = self._recurrent = []
        self._counted = False
        return buckets


def _is_left_whole(passes: Passes, unit: Unit, module: nn.Module) -> bool:
    """Whether a loss calls a layer whose weights are there, as it may for each of its chunks."""
    if module in unit.root.modules or not (unit.stays_whole and passes.lender.loss_may_follow):
        return False
    if passes.views.open or not passes.structure.index.is_current():
        return False
    params = (param for part in passes.structure.parts_of.get(unit, ()) for param in part.params)
    has_inner_units = any(inner is not unit for inner in units_in(module))
    return not has_inner_units and all(map(passes.lender.has, params))


@internals.outside_compiler
def _enter_from_output(
    passes: Passes, unit: Unit, buckets: list[Bucket], clocks: tuple[int, int], _: Any
) -> None:
    with internals.bookkeeping():
        passes.enter_in_backward(unit)
        # What a rank holds may depend on its garbage collector.
        if not passes.is_static:
            passes.residency.fill_held(buckets, *clocks)


def _hold_the_same(tables: list[dict[str, Any]], others: list[dict[str, Any]]) -> bool:
    return each.are_same(each.values_of(tables), each.values_of(others))


def _renews(new: Any, old: Any) -> bool:
    """Whether `new` is a frozen parameter like the weight `old`, as unmerging an adapter makes."""
    if type(new) is not nn.Parameter or not isinstance(old, Weight):
        return False
    frozen = not (new.requires_grad or old.requires_grad)
    return frozen and (new.shape, new.dtype, new.device) == (old.shape, old.dtype, old.device)


class SubmoduleEntry:
    """Stands in for the call of a submodule while its unit rests, and enters the unit first.

    That makes `model.encoder(x)` work on a sharded model. It is taken away while the unit runs,
    so it costs nothing there.
    """

    def __init__(self, module: nn.Module, unit: Unit | None, replaces: Any = None) -> None:
        """`replaces` is the module's compiled call, if this stands in for that."""
        self._module, self._unit, self.replaces = module, unit, replaces

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the submodule, inside its unit. `compile()` after sharding traces this."""
        call = self.replaces or partial(internals.call_with_hooks, self._module)
        if self._unit is None or self._unit.active:
            return call(*args, **kwargs)
        return run_unit(self._unit, self._module, call, args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> SubmoduleEntry:
        return SubmoduleEntry(copy.deepcopy(self._module, memo), copied_along(self._unit, memo))

    def __reduce__(self) -> Any:
        return partial, (internals.call_with_hooks, self._module)


def enclosing_unit(module: nn.Module) -> Unit | None:
    """The unit that holds the parameters of a module that is not a unit itself."""
    entry = vars(module).get(internals.CALL)
    return entry._unit if isinstance(entry, SubmoduleEntry) else None


def add_submodule_entries(unit: Unit, modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if unit_of(module) is None and any(map(holds_shards, module.modules())):
            state = vars(module)
            state[internals.CALL] = SubmoduleEntry(module, unit)
            if compiled := state.get(internals.COMPILED_CALL):
                inner = compiled.replaces if isinstance(compiled, SubmoduleEntry) else compiled
                state[internals.COMPILED_CALL] = SubmoduleEntry(module, unit, inner)
