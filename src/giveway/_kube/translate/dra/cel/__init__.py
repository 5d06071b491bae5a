"""These modules evaluate selectors, which users write in the Common Expression Language.

The API server's estimate of a selector's cost is for another implementation, and does not bound the
memory that ours takes. So selectors run in a child process, which alone imports the CEL library.
"""
