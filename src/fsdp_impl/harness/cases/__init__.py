"""Small training programs that run unchanged in one process and on any engine.

`catalogue` lists them, `run` is what they are written against, `running` puts them on real
ranks and `judging` compares what they recorded with one plain float64 process.
"""
