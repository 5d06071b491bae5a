"""This package holds the options and the kinds of value that several commands share."""
