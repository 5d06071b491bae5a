"""This package reads the policy file, and answers questions about a policy.

    schema          the policy's keys, as the structs that the rest of Giveway sees
    notations       the kinds of value, and how each is written and read
    load            reads and validates the file
    team_faults     checks the teams together
    declared/       adds the teams and reservations that are declared outside the file
    json_schema     describes the keys for editors
    document        YAML values that know their line, for error messages
    bounded_yaml    loads YAML, within limits
    reservations    reads a reservation's dates, and checks its keys together
    recurrence      when a reservation occurs
    clashes         finds reservations that cannot all be met, with gpu_matching
    advice          warnings about a valid policy, with calendar_advice
    admission       the teams, tiers and time limits that a user may ask for
    fitting         matches the policy's names of GPU models to a fleet's
    prices          what a GPU-hour costs
    slurm           what its tiers and teams are on Slurm

docs/policy.md documents the keys.
"""
