"""This package reads files as people and programs save them: text, tables and documents."""
