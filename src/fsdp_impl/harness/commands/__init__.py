"""The subcommands: each module here has `add_parser(subparsers)` and `run(args) -> int`."""
