"""This package is `giveway simulate --tune`, which searches for a better policy on a history.

    tuner           splits the history, searches the first part, and checks on the rest
    search          makes one change after another, for as long as it has time
    race            finds one change whose gain is beyond chance
    standing        estimates how a change stands in a race
    replays         runs policies on the variants of one part, side by side
    changes         what a search may change, with guarantees
    judging         says whether one policy's figures are better than another's
    figures         replays a policy, and measures it, with guarantee_waits
    parts           cuts a history in two, and makes variants of a part
    policy_file     writes the changes into the user's file
    report          the results, as --json has them, with wording and chart

docs/evaluating/tuning.md describes the method.
"""
