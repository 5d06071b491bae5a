"""This package turns a wish for a part of a card into what a cluster has to be asked for.

`means` lists the ways in which a cluster hands out cards, and ranks them.
`claims` writes the request for a way that takes DRA, and `edits` what has to change in a pod.
"""
