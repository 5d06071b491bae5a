"""This package writes the Slurm settings that come nearest to a policy. It applies nothing.

export          puts the parts together
script          writes them as a shell script, after the functions in functions.sh
accounting      the QOS, accounts and users' limits that sacctmgr sets
reservations    the reservations that scontrol makes
slurm_conf      the lines of slurm.conf
differences     what becomes of each key of the policy, and the list of what is not the same
names           refuses names that Slurm would misread
"""
