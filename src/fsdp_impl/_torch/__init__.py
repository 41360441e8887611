"""Every private or version-dependent torch name, so that an upgrade is mended in one place.

There is a file per user, because some of these imports are too heavy for `import fsdp_impl`.
"""
