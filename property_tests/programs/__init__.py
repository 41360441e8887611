"""Whole training jobs as data: `generating` draws, `playing` and `running` run, `judging` judges.

A failure prints its `Program`. Paste that into `found.py` to replay it for good.
"""
