"""The driver for one machine: real processes behind a Unix socket."""
