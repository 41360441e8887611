"""Sizes that trade memory against messages. No result depends on them.

They are read when a model first runs, and must be the same on every rank.
"""

# A parameter this large is its own message, received in place; smaller ones are packed together.
ALONE_BYTES = 1 << 20

# Neighbouring units share their messages while together they are no larger than this.
MERGE_BYTES = 4 << 20

# A larger unit is cut in two, so that half its gradients are sent while the rest are computed.
SPLIT_BYTES = 16 << 20

# With reshard_after_forward=None, this much of the last-used weights waits for the backward.
# None does if the activations that a forward saves are over twice as large.
KEEP_BYTES = 32 << 20

# Under CPU offload, this much of the gradients may be on its way before the host waits for some.
STAGED_BYTES = 1 << 30
