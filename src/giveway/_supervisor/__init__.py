"""The parent of one run of one local job. Standard library only."""
