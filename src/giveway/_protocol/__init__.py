"""This package is what the client, the server and a job's supervisor agree on.

It uses the standard library only, and little of that, because `giveway run` imports it.
"""
