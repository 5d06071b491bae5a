"""This package reads the policy file, and answers questions about a policy.

    schema          the policy, as the rest of Giveway sees it
    load            reads and validates the file
    document        YAML values that know their line, for error messages
    bounded_yaml    refuses YAML that is too large to load
    advice          warnings about a valid policy
    admission       the teams, tiers and time limits that a user may ask for
    fitting         matches the policy's names of GPU models to a fleet's
    prices          what a GPU-hour costs

`policy.schema.json` describes the same keys for editors. docs/policy.md documents them.
"""
