"""Jobs that combine the engine's features, as data: `generating` draws, and `playing` runs them.

A failure prints its `Program`. Paste that into `found.py` to replay it for good.
"""
