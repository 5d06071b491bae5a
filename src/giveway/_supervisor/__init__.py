"""The supervisor is the parent process of one run of one local job, or of one call of a hook.

It outlives the server, and uses the standard library only so that it starts fast.
"""
