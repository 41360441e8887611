"""Everyday tensor operations on weights and gradients at rest, as data.

`generating` draws a `Sequence` of `operations`, and `playing` runs it. The ranks and the judge are
those of `programs`. A failure prints its `Sequence`: paste that into `found.py` to replay it.
"""
