"""This package reads files as people and programs save them: text, tables and documents.

It knows nothing of jobs or GPUs. Every reader has limits on size, and names the place of an error.
"""
