"""Each command is one module, in the folder of its topic.

A command's module has three names:

- `EXAMPLES`, the command lines that its `--help` ends with;
- `add_arguments(parser)`, which declares its options;
- `main(arguments)`, which does the work and returns the exit code.
"""

import importlib
from types import ModuleType

TOPICS = {
    "jobs": "Running jobs",
    "admin": "Running a scheduler",
    "planning": "Planning and policy",
    "setup": "Getting started",
}
"""Each topic's folder, and its heading in `giveway --help`."""

COMMANDS = {
    "run": ("jobs", "run a command on GPUs"),
    "status": ("jobs", "show the GPUs, the teams and the queue"),
    "why": ("jobs", "explain why a job is waiting, is running or has stopped"),
    "logs": ("jobs", "print a job's output"),
    "wait": ("jobs", "wait for jobs to end, and exit as they did"),
    "cancel": ("jobs", "cancel jobs"),
    "rerun": ("jobs", "run jobs that have ended again, from the start"),
    "resume": ("jobs", "run jobs that ended unfinished again, from their checkpoints"),
    "hold": ("jobs", "keep jobs out of the queue"),
    "release": ("jobs", "let jobs that are on hold back into the queue"),
    "requeue": ("jobs", "give running jobs notice, and queue them again"),
    "update": ("jobs", "change a job's tier, time limit or deadline"),
    "snooze": ("jobs", "keep an idle job from being reclaimed for a while"),
    "serve": ("admin", "schedule this machine's GPUs or a Kubernetes cluster's, or follow Slurm"),
    "stop": ("admin", "stop the server, and leave its jobs running"),
    "drain": ("admin", "take GPUs out of service, now or for planned maintenance"),
    "dashboard": ("admin", "print the link to the live dashboard"),
    "report": ("admin", "show GPU-hours, waits, cost and savings, by team, user, tier or job"),
    "mig-plan": ("admin", "propose MIG layouts for the waiting jobs, or apply them"),
    "audit": ("planning", "find wasted GPUs and what they cost, without changing anything"),
    "simulate": ("planning", "replay past jobs under a policy, to see who gains and who loses"),
    "quotas": ("planning", "write a policy from another scheduler's quotas, or from past jobs"),
    "export": ("planning", "print the Slurm settings that come nearest to a policy"),
    "check": ("planning", "check a policy file"),
    "schema": ("planning", "print the policy's JSON Schema, for editors"),
    "doctor": ("setup", "check that this machine's GPUs can run jobs, and say what to do if not"),
    "demo": ("setup", "watch an experiment give way to critical work, on virtual GPUs"),
    "examples": ("setup", "write out the examples, starter policies and deployment files"),
    "use": ("setup", "choose where commands act by default: on Kubernetes, on Slurm, or here"),
    "completion": ("setup", "print a shell script that completes commands and options"),
}
"""Each command's topic and its summary."""


def module_of(command: str) -> ModuleType:
    """Import and return a command's module."""
    topic, _ = COMMANDS[command]
    return importlib.import_module(f"giveway._cli.commands.{topic}.{command.replace('-', '_')}")
