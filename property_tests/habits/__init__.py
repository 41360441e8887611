"""Models whose layers have habits, as data: `generating` draws them, and `playing` trains them.

A failure prints its `Program`. Paste that into `found.py` to replay it for good.
"""
