"""This package has the parts that follow a script's loop, and the objects that it changes."""
