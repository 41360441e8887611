"""The private and version-dependent torch names that only the harness needs."""
