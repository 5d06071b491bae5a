"""These modules translate between Dynamic Resource Allocation and the engine's claims and offers.

- `inventory` says what the drivers' slices hold, and what an allocated claim has. It needs no CEL.
- `holdings` counts the GPUs of claims for audits, histories and the ledger. It needs no CEL either.
- `offers` turns claims into the engine's requests, and lists the devices that match on each node.
- `allocation` turns the engine's choice into the status that a claim is given.
- `extended` makes the claim that stands for a pod's extended resources.
"""
