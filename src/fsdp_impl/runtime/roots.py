"""Finding the `Passes` of a unit's root, and making them anew when the model has changed."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch import patches
from fsdp_impl.comm.channel import Channel
from fsdp_impl.errors import FSDPError
from fsdp_impl.model import masters
from fsdp_impl.model.structure import Structure
from fsdp_impl.model.unit import Unit
from fsdp_impl.model.weight import WEIGHT_CLASSES
from fsdp_impl.protocol import recovery
from fsdp_impl.protocol.long_waits import watch_passes_on
from fsdp_impl.protocol.schedule import REFUSE, ControlMessage
from fsdp_impl.report.opening import announce
from fsdp_impl.resting import old_aliases, running
from fsdp_impl.runtime import autograd_calls, borrowing, saved
from fsdp_impl.runtime.passes import Passes, running_roots
from fsdp_impl.runtime.records import History
from fsdp_impl.runtime.split_backward import backward_to_inputs, backward_to_weights

_PASSES = "_fsdp_impl_passes"  # on a root's first module, so that they live as long as the model


def passes_of(unit: Unit) -> Passes | None:
    """Those that the unit's root last ran with, if it has run."""
    return vars(unit.root.modules[0]).get(_PASSES)


def holding(dtensors: Iterable[Tensor]) -> list[Passes]:
    """Those of every root with one of these parameters, in the same order on every rank."""
    ids = set(map(id, dtensors))
    found = [each for each in running_roots if _holds(each, ids)]
    return sorted(found, key=lambda passes: passes.structure.root.serial)


def outdate_around(unit: Unit) -> None:
    """Have the roots that share a module with a new unit look at their models again."""
    modules = {inner for module in unit.modules for inner in module.modules()}
    for index in [passes.structure.index for passes in running_roots]:
        if not all(map(modules.isdisjoint, index.modules.values())):
            index.outdate()


def _holds(passes: Passes, ids: set[int]) -> bool:
    structure = passes.structure
    return not ids.isdisjoint(structure.index.params) and passes_of(structure.root) is passes


def up_to_date(unit: Unit) -> Passes:
    """Those of the unit's root, for the model as it stands now."""
    root, passes = unit.root, passes_of(unit)
    try:
        if passes is None or not (passes.views.open or passes.structure.index.is_current()):
            passes = _rebuild(root, passes)
        index, evaluates = passes.structure.index, not torch.is_grad_enabled()
        may_change = index.has_masters and passes.at_rest and not passes.views.open
        if may_change and masters.restore(index.dtensors, only_unfrozen=evaluates):
            passes = _rebuild(root, passes)
        if old_aliases.watched:
            old_aliases.refuse_lost_writes(passes.structure.index.dtensors)
    except FSDPError as error:
        _tell_other_ranks(root, error)
        raise
    return passes


def _rebuild(root: Unit, old: Passes | None) -> Passes:
    if old is not None:
        old.lender.settle()
        old.abandon()
        old.drop_copies()
    slots = {key: param.slot for key, param in old.structure.index.params.items()} if old else {}
    with internals.bookkeeping():
        with internals.without_subclass_functions():
            structure = Structure(root, slots)
        passes = Passes(structure, old.history if old else History())
        if old is None:
            announce(structure, passes.channel.survey(structure.mesh, structure.settings))
    for param in passes.structure.params:
        arrive = partial(passes.arrivals.arrive, passes.structure.part_of[param].bucket, param)
        param.slot.take_over(param.name, borrowing.WeightSource(passes, param), arrive)
    reader = borrowing.ParameterReader(passes)
    for unit, holders in passes.structure.index.holders.items():
        vars(unit.modules[0]).pop(_PASSES, None)  # it may have been a root itself
        for holder in holders:
            holder.table.reader = reader
    vars(root.modules[0])[_PASSES] = passes
    running_roots.add(passes)
    watch_passes_on(passes.channel)
    for replaced in [p for p in running_roots if passes_of(p.structure.root) is not p]:
        running.with_wholes.discard(replaced.lender)
        running.models.discard(replaced.lender)
        running_roots.discard(replaced)
    patches.around_backward(autograd_calls.run_backward)
    patches.filter_saved_tensors(saved.with_weights)
    patches.set_hooks_aside_for_transforms(saved.are_ours)
    patches.take_for_plain_parameters(WEIGHT_CLASSES)
    patches.split_pipeline_backwards(backward_to_inputs, backward_to_weights)
    return passes


def _tell_other_ranks(root: Unit, error: FSDPError) -> None:
    """Answer the ranks whose model is in order, which wait for this one to start a pass."""
    channel = passes.channel if (passes := passes_of(root)) else Channel.of(root.mesh)
    if not (channel.is_alone or root.static_graph):
        message = ControlMessage(root.serial, REFUSE, str(error))
        tell = partial(channel.exchange, message, "report an error")
        recovery.wind_down(tell, channel, root.settings.patience)
