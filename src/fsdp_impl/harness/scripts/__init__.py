"""`check --script`: a training script, run several times with other meanings of `fully_shard`.

In the caller: `check` orders the runs, `launching` starts them, `joining` puts the ranks' records
together, `judging` compares them, and `hidden` looks for what a comparison cannot show.
On a rank: `playing` runs the script under `switching`, `probe`, `steering` and `guard`.
"""
