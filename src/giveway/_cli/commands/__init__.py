"""Each module has `add_arguments(parser)` and `main(arguments)`, which returns the exit code."""
