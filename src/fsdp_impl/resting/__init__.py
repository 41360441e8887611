"""A sharded parameter between passes, where it behaves as one process's tensor does.

`tensor.py` has the class, and `routing.py` chooses among the other files. Those run with its
`__torch_function__` turned off, so what they do to a DTensor is what torch does.
"""
