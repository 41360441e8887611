"""Judging the loss curves of runs made elsewhere: `fsdp-impl compare`."""
