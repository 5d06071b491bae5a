"""This package knows Slurm: it runs Slurm's commands, and reads what they print.

It asks for tables, whose columns are the same from 22.05 to 26.05, and not for JSON, whose form
changes with most releases. It uses the standard library alone. Imports point down this list:

    cluster                                 asks a live cluster
    reasons                                 puts a job's state and its reason in Giveway's words
    jobs, runs, nodes, placements, config   say what is read, and make it from a table's cells
    commands                                runs a command, and says why it failed
    cells, gres, hostlist, tres             parse Slurm's notations
    marks, published                        say what `serve` and the commands tell each other
    notice                                  says how a job gets notice, and is requeued
"""
