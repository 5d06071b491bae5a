"""Each command is one module, in the folder of its topic.

A command's module has three names:

- `EXAMPLES`, the command lines that its `--help` ends with;
- `add_arguments(parser)`, which declares its options;
- `main(arguments)`, which does the work and returns the exit code.
"""
