"""`python -m fsdp_impl` is `fsdp-impl`."""

import sys

from fsdp_impl.harness.cli import main

if __name__ == "__main__":
    sys.exit(main())
