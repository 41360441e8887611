"""The subcommands. Each has its help as its docstring, `add_arguments(parser)` and `run(args)`."""
