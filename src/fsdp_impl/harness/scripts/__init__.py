"""`check --script`: a training script, run several times with other meanings of `fully_shard`.

In the command: `check` orders the runs, `launching` starts them, `joining` puts the ranks' records
together, `rerunning` has them judged, and `hidden` looks for what a comparison cannot show.
On a rank: `playing` runs the script under `switching`, `probe`, `steering` and `intercepting`.
Beside the ranks: `guard` protects the user's files, and `made` moves the script's own aside.
"""
