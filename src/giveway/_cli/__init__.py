"""The command line parses its arguments, calls a backend or an analysis, and prints."""
