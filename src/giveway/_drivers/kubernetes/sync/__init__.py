"""These modules turn the cluster's pods and nodes into events for the engine.

`decision_recorder` goes the other way, and writes the engine's decisions into the pods' records.
"""
