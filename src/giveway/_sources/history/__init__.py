"""This package reads histories of jobs and fleets of nodes, in any format that Giveway knows.

`formats` and `fleets` tell a file's format by its content, and call the reader for it.
"""
