"""The model holds the types that every other part shares: jobs, nodes, events and decisions.

Many of these structs are stored whole, in the job store or on pods. Where a field has
`field(name=...)`, that is its name in storage, and it never changes.
"""
