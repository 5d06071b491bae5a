"""A backend is what the commands call to reach a scheduler, wherever it runs.

`protocol.Backend` is the interface. `local` implements it for this machine's server, with the help
of `autostart` and `terminal`, and `kubernetes` and `slurm` implement it for a cluster. `choice`
picks one, and `option_support` says which options of `run` each refuses.

Backends are clients, so they import no engine, driver or store. The local one is on the path of
`giveway run`, and uses the standard library alone.
"""
