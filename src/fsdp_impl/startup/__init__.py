"""`fsdp-impl run`: a new interpreter, which calls `install()` when its program imports torch.

Nothing here imports torch, so a script's own settings still come before that import.
"""
