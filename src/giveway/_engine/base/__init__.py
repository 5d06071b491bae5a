"""The base layer holds the types that all of the engine uses: jobs, teams, ranks and timers."""
