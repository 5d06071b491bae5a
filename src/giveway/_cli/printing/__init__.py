"""This package turns what backends and analyses return into text for a terminal."""
