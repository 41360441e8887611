"""An optimizer's step on sharded parameters. See [Note: How an optimizer steps] in `hooks.py`."""
