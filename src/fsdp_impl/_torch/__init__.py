"""The engine's private and version-dependent torch names, so that an upgrade is mended here.

There is a file per user, because some of these imports are too heavy for `import fsdp_impl`.
Those that only the harness needs are in `harness/_torch/`.
"""
