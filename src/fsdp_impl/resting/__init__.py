"""A sharded parameter between passes, where it behaves as one process's tensor does.

`tensor.py` has the class. All other files run with its `__torch_function__` turned off, so what
they do to a DTensor is what torch does.
"""
