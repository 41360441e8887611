"""Sequences that once showed a fault, by what they showed."""

from property_tests.sequences.sequence import Sequence, Step

FOUND = {
    "dropout of a transposed weight": Sequence((Step("t"), Step("dropout")), mesh=(3,)),
    "a gradient with an offset in its storage is deep-copied": Sequence(
        (Step("deepcopy", x=3), Step("deepcopy", x=2)), shape=(12, 6), mesh=(3,)
    ),
    "the minimum where a shard is empty": Sequence((Step("min"),), shape=(1, 3), mesh=(3,)),
    "shards are copied into an unreduced gradient": Sequence(
        (Step("copy_", x=1),), mesh=(3,), synced=False
    ),
    "another gradient in the same storage is written to": Sequence(
        (Step("row", x=1), Step("zero_", x=4)), mesh=(3,)
    ),
    "a view of a minimum is written to": Sequence(
        (Step("min"), Step("element"), Step("fill_", n=2)), mesh=(3,)
    ),
    "a diagonal is made contiguous, which copies it": Sequence(
        (Step("diagonal"), Step("contiguous"), Step("zero_")), mesh=(3,)
    ),
    "ones are made like an unreduced gradient": Sequence(
        (Step("new_ones", x=1),), mesh=(2, 2), synced=False
    ),
    "argmax where a shard is empty": Sequence((Step("argmax"),), shape=(1, 3), mesh=(3,)),
    "any() of several ranks becomes a number": Sequence((Step("any"),), mesh=(3,)),
    "tensors of two shapes are compared": Sequence(
        (Step("t"), Step("data", x=3), Step("equal", x=1)), mesh=(3,)
    ),
    "a row is deep-copied": Sequence((Step("row", n=1), Step("deepcopy")), mesh=(3,)),
    "an unreduced gradient is filled": Sequence(
        (Step("fill_", x=1, n=2),), mesh=(3,), synced=False
    ),
    "a row of a gradient that replicas have yet to add up is filled": Sequence(
        (Step("row", x=1), Step("fill_", n=1)), mesh=(2, 2), synced=False
    ),
}
