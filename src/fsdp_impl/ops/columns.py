"""Gathers in two stages, and the columns of weights between them. See [Note: The host tier]."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, cast

from torch import Tensor

from fsdp_impl._torch import engine as internals
from fsdp_impl.comm.hosts import HostTier
from fsdp_impl.comm.wire import Stages, Wire
from fsdp_impl.model.bucket import Bucket
from fsdp_impl.ops import gather


class Column(NamedTuple):
    """This rank's column of a bucket's weights."""

    messages: list[Tensor]
    source: gather.Gathering

    def own_rows(self, bucket: Bucket) -> list[Tensor]:
        """For each parameter, the view of it that was copied from this rank's shard."""
        tier, (_, layouts, packing, *_) = cast(HostTier, bucket.tier), bucket.contents
        rows = [tier.by_host(message)[tier.host] for message in self.messages]
        pieces = packing.split(rows)
        rank = bucket.params[0].rank
        return [each.shard_in(piece, rank) for each, piece in zip(layouts, pieces, strict=True)]


class Stock(NamedTuple):
    """What one rank has of columns, by the indices of buckets. A pass goes by what all have."""

    kept: tuple[int, ...] = ()
    held: tuple[int, ...] = ()


class Columns:
    """The columns of one pass. Only its schedule changes them, so they are alike on all ranks."""

    def __init__(self, kept: Collection[Bucket], held: Mapping[Bucket, Column]) -> None:
        """The columns of `kept` buckets stay once they have crossed. Others serve one gather."""
        self.kept, self.held = set(kept), {b: c for b, c in held.items() if b in kept}
        self._in_passing: dict[Bucket, Column] = {}

    def stock(self) -> Stock:
        """For the other ranks."""
        return Stock(*(tuple(sorted(b.index for b in each)) for each in (self.kept, self.held)))

    def common(self, stocks: Collection[Stock | None]) -> "Columns | None":
        """What all ranks have, as a new object: a pass that has raised goes on with its own."""
        if len(given := [*filter(None, stocks)]) < len(stocks):
            return None
        kept = [b for b in self.kept if all(b.index in stock.kept for stock in given)]
        held = (b for b in self.held if all(b.index in stock.held for stock in given))
        return Columns(kept, {bucket: self.held[bucket] for bucket in held})

    def serves(self, bucket: Bucket) -> bool:
        """Whether to gather it in two stages. A column that is stale will not do."""
        if bucket in self.held:
            return self.held[bucket].source.is_current()
        return bool(bucket.column_nbytes)

    def cross(self, bucket: Bucket, upload: gather.Upload) -> Stages[None] | None:
        """The first stage, unless the column is here or on its way."""
        is_here = bucket in self.held or bucket in self._in_passing
        return None if is_here else self._cross(bucket, upload)

    def _cross(self, bucket: Bucket, upload: gather.Upload) -> Stages[None]:
        wire, dtype = cast(HostTier, bucket.tier).across, bucket.kind.compute
        shards, source = gather.shards_of(bucket, dtype, upload), gather.Gathering(bucket)
        messages = gather.pack(bucket, bucket.contents, shards, wire, dtype)
        stages = bucket.transport.gather(wire, messages)
        works = next(stages)
        # Only now: a launch that ran out of memory is tried again.
        (self.held if bucket in self.kept else self._in_passing)[bucket] = Column(messages, source)
        yield works
        yield from stages

    def spread(self, bucket: Bucket) -> Stages[gather.Gathered]:
        """The second stage, once the first has ended."""
        tier, contents = cast(HostTier, bucket.tier), bucket.contents
        wire, column = cast(Wire, bucket.shard_wire), self.held.get(bucket)
        own, source = column or self._in_passing[bucket]
        messages = gather.allocate(bucket, contents, wire, wire.size, bucket.kind.compute)
        internals.copy_each(list(map(tier.column_of, messages)), list(map(tier.by_host, own)))
        stages = bucket.transport.gather_in_place(tier.within, tier.slices(messages))
        works = next(stages)
        self._in_passing.pop(bucket, None)
        del own, column
        yield works
        yield from stages
        return source.result(gather.unpack(contents, messages), [])
