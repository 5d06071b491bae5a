"""These are sbatch's options, as of Slurm 26.05, and what Giveway does with each.

All are listed, since a misspelt one must not pass for one that is ignored, and since any of them
may be abbreviated.
"""

SHORT = {
    "A": "account",
    "a": "array",
    "B": "extra-node-info",
    "b": "begin",
    "C": "constraint",
    "c": "cpus-per-task",
    "D": "chdir",
    "d": "dependency",
    "e": "error",
    "F": "nodefile",
    "G": "gpus",
    "H": "hold",
    "i": "input",
    "J": "job-name",
    "k": "no-kill",
    "L": "licenses",
    "M": "clusters",
    "m": "distribution",
    "N": "nodes",
    "n": "ntasks",
    "O": "overcommit",
    "o": "output",
    "p": "partition",
    "Q": "quiet",
    "q": "qos",
    "S": "core-spec",
    "s": "oversubscribe",
    "t": "time",
    "v": "verbose",
    "W": "wait",
    "w": "nodelist",
    "x": "exclude",
}

ALIASES = {"tasks-per-node": "ntasks-per-node", "ntasks-per-tres": "ntasks-per-gpu"}

WITH_A_VALUE = frozenset(
    """
    account acctg-freq array batch bb bbf begin chdir cluster cluster-constraint clusters comment
    constraint container container-id context core-spec cores-per-socket cpu-freq cpus-per-gpu
    cpus-per-task deadline delay-boot dependency distribution error exclude export export-file extra
    extra-node-info gid gpu-bind gpu-freq gpus gpus-per-node gpus-per-socket gpus-per-task gres
    gres-flags hint input job-name kill-on-invalid-dep licenses mail-type mail-user mcs-label mem
    mem-bind mem-per-cpu mem-per-gpu mem-update mincpus network nodefile nodelist nodes ntasks
    ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-socket ntasks-per-tres open-mode
    output partition prefer priority profile qos reservation resources runtime segment signal
    sockets-per-node switches tasks-per-node thread-spec threads-per-core time time-min tmp
    tres-bind tres-per-task uid wait-all-nodes wckey wrap
    """.split()  # noqa: SIM905
)

MAY_HAVE_A_VALUE = frozenset(
    {"exclusive", "nice", "no-kill", "oom-kill-step", "propagate", "requeue", "resv-ports"}
)
"""These take a value only if it is joined to them, as in --nice=5."""

WITHOUT_A_VALUE = frozenset(
    """
    consolidate-segments contiguous external get-user-env hold ignore-pbs no-requeue overcommit
    oversubscribe parsable quiet reboot spread-job spread-segments stepmgr test-only use-min-nodes
    verbose wait
    """.split()  # noqa: SIM905
)

ALL = WITH_A_VALUE | MAY_HAVE_A_VALUE | WITHOUT_A_VALUE

REFUSED = {
    "container": "Giveway starts no container. Start it from the script",
    "container-id": "Giveway starts no container. Start it from the script",
    "export-file": "Giveway does not read it. Set the variables before you submit",
    "external": "Giveway would run the script. Remove the line",
    "gid": "a job runs as whoever submits it. Remove the line",
    "gpus-per-socket": "Giveway does not count by socket. Write --gpus",
    "hold": "the job would start at once. Submit it with --begin, and then use 'giveway hold'",
    "test-only": "the job would really run. Remove the line, and pass --dry-run",
    "tres-per-task": "Giveway does not read it. Write --cpus-per-task and --gpus-per-task",
    "uid": "a job runs as whoever submits it. Remove the line",
    "wrap": "the script is the command. Remove the line",
}
"""To ignore one of these would run another job than was meant. Each has its reason."""

NEAREST_FLAGS = {
    "account": "--team",
    "constraint": "--gpu-model",
    "mail-type": "--on-exit",
    "mail-user": "--on-exit",
    "nice": "--tier",
    "partition": "--tier",
    "priority": "--tier",
    "qos": "--tier",
}
"""These are ignored, and `giveway run` has a flag that comes near."""
