"""This package examines a machine for `giveway doctor`. It needs no server, and changes nothing.

People paste what it finds into bug reports. So it passes on no text that could quote a command, a
URL or a file's content: not a server's warnings, and not the error in a policy.
"""
