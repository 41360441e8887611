"""Passes that wait for no other rank, because this one has every weight.

[Note: Solo passes]
On FSDP2 a unit that is still whole sends nothing. So with `reshard_after_forward=False`, or after
`unshard()`, ranks may run different numbers of forwards, and scripts rely on that.

All ranks must come to the same choice without talking. So they agree once that each has every
weight, at the end of a forward or by `unshard()`. From then on each goes solo until its own weights
are freed or out of date. Whatever brings that about, such as a step or a load, happens on all.
"""

from fsdp_impl._torch import engine as internals
from fsdp_impl.model.structure import Structure
from fsdp_impl.runtime import freshness
from fsdp_impl.runtime.residency import Residency
from fsdp_impl.runtime.views import Views


class WholeModel:
    """A model of which every rank was known to have all weights. See [Note: Solo passes]."""

    def __init__(self, structure: Structure, residency: Residency, views: Views) -> None:
        self._structure, self._residency, self._views = structure, residency, views
        self._watch = freshness.ShardWatch(filter(residency.current_copy, structure.sharded))

    def is_still_whole(self) -> bool:
        """Whether this rank has them yet. It frees those whose shards turn out to have changed."""
        structure, watch = self._structure, self._watch
        if structure.device.type != "cpu" and internals.is_capturing(structure.device):
            return False  # a graph that is replayed must gather
        suspects = {}
        for bucket in structure.sharded:
            if self._views.shows(bucket):
                continue
            copy = self._residency.current_copy(bucket)
            if copy is None or not bucket.stays_whole:
                return False
            if watch.shows_write(bucket):
                self._residency.invalidate()
                return False
            # Reading can remove the mark too, and one rank alone may have read.
            if not (watch.rules_out_write(bucket) or bucket.extended):
                suspects[bucket] = freshness.own_rows(bucket, copy.wholes)
        if structure.settings.allow_meta or freshness.equal_to_shards(suspects) == suspects.keys():
            return True
        self._residency.invalidate()
        return False
