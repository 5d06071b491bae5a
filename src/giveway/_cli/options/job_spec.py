"""These are the options of `giveway run`, and `spec_of` turns them into a JobSpec."""

from __future__ import annotations

import argparse
import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable

from giveway._backends import job_options
from giveway._backends.job_spec import DEFAULT_SIGNAL, JobSpec
from giveway._cli.options import values
from giveway._cli.options.backend import add_cluster
from giveway._cli.printing.output import warn
from giveway._protocol.errors import UserError

_MOST_RETRIES = 1000


def add_job_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-d", "--detach", action="store_true", help="print the job's id, and return at once")
    add("-it", "-i", "-t", "--interactive", action="store_true", help="give the job a terminal")
    add("--dry-run", action="store_true", help="say what would happen, and submit nothing")
    add("--sbatch", metavar="FILE", help="run this Slurm script, with its #SBATCH lines as options")
    add(
        "--gpus",
        type=values.read_by(job_options.parse_gpus),
        default={},
        metavar="N",
        help="how many GPUs (default: 1); a share, as in 0.25 or 2x0.5; or a range, as in 2-8",
    )
    add(
        "--gpu-memory",
        type=_gpu_memory,
        default=0,
        metavar="SIZE",
        help="take a share of a GPU with this much memory, as in 10G",
    )
    add("--isolated", action="store_true", help="take the smallest MIG slice with that memory")
    add("--mig", metavar="PROFILE", help="take a MIG slice of this profile, as in 1g.10gb")
    add(
        "--gpu-model",
        action="extend",
        type=values.read_by(job_options.parse_models),
        default=[],
        metavar="NAME",
        help="the GPU models that it may use, as in H100,A100",
    )
    add(
        "--cpus",
        type=values.read_by(job_options.parse_cpus),
        metavar="N",
        help="the CPUs to set aside for it",
    )
    add(
        "--memory",
        type=values.memory,
        metavar="SIZE",
        help="the memory to set aside for it, as in 16G",
    )
    add("--tier", help="critical, standard (the default), experiment, or one of the policy's")
    add("--team", help="the team that it runs for (default: your first team)")
    add("--name", help="a name that everyone can see")
    add(
        "--checkpoint",
        metavar="HOW",
        help="when it saves: on-notice, at an interval such as 30m, or never (the default)",
    )
    add(
        "--signal",
        type=values.read_by(job_options.parse_signal),
        default=argparse.SUPPRESS,
        metavar="NAME",
        help="the signal that gives an on-notice job its notice (default: TERM), or none",
    )
    add("--grace", type=values.duration, metavar="TIME", help="how long it needs to save")
    add(
        "--time-limit",
        type=values.positive_duration,
        metavar="TIME",
        help="the longest that one attempt may run",
    )
    add("--no-requeue", action="store_true", help="if it is preempted, do not run it again")
    add("--serving", action="store_true", help="it is a service, and runs until it is cancelled")
    add("--checkpoint-dir", metavar="FOLDER", help="its checkpoint folder, if not Giveway's own")
    add("--output", metavar="FILE", help="also write its output here, as in 'logs/{id}.log'")
    add(
        "--on-exit",
        type=values.read_by(_words),
        default=[],
        metavar="COMMAND",
        help="run this, as you, when the job has ended",
    )
    add(
        "--env",
        action="append",
        type=values.read_by(job_options.parse_variable),
        default=[],
        metavar="NAME=VALUE",
        help="give it this variable; a name alone has the value that it has here",
    )
    add_cluster(parser)
    _add_pod(parser.add_argument_group("on Kubernetes").add_argument)
    _add_sweep(parser.add_argument_group("a sweep").add_argument)
    _add_timing(parser.add_argument_group("when it runs, and how often").add_argument)
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _add_pod(add: Callable[..., object]) -> None:
    add("--image", help="the container image that has the command")
    add(
        "--nodes",
        type=values.whole_number(1, job_options.MOST_NODES),
        metavar="N",
        help="divide its GPUs among so many nodes, also on Slurm (default: as few as will do)",
    )
    add(
        "--volume",
        action="append",
        type=values.read_by(job_options.parse_volume),
        default=[],
        metavar="CLAIM[:PATH][:ro]",
        help="mount this PersistentVolumeClaim; the first writable one holds its checkpoints",
    )
    add(
        "--pod-template",
        metavar="FILE",
        help="a pod that has what no option says (default: $GIVEWAY_POD_TEMPLATE)",
    )
    add(
        "-n",
        "--job-namespace",
        type=values.read_by(job_options.parse_namespace),
        metavar="NAME",
        help="where the job runs (default: the context's namespace)",
    )
    add("--manifest", action="store_true", help="make a dry run that prints the objects as YAML")


def _add_sweep(add: Callable[..., object]) -> None:
    add(
        "--array",
        type=values.read_by(job_options.parse_array),
        default=(None, None),
        metavar="RANGE",
        help="run a task for each number, as in 1-40; with 1-40%%4, four at a time",
    )
    add(
        "--each",
        action="append",
        type=values.read_by(job_options.parse_each),
        default=[],
        metavar="NAME=A,B",
        help="run a task for each value, in place of {NAME}; several give every combination",
    )
    add(
        "--at-once",
        type=values.whole_number(1, 10**9),
        metavar="N",
        help="the most tasks that run together",
    )


def _add_timing(add: Callable[..., object]) -> None:
    for flag, ending in (("--after", "succeeded"), ("--after-any", "ended in any way")):
        add(
            flag,
            action="extend",
            type=values.read_by(job_options.parse_dependency),
            default=[],
            metavar="JOB",
            help=f"wait until this job or sweep has {ending}",
        )
    add(
        "--begin",
        type=values.moment,
        metavar="TIME",
        help="wait until then, as in 22:00, '2027-01-15 17:00' or +2h",
    )
    add(
        "--deadline",
        type=values.future_date,
        metavar="TIME",
        help="when it should have ended, as in 'friday 17:00' or +2d; it needs a time limit",
    )
    add("--escalate", metavar="TIER", help="promote it to this tier, if its deadline requires")
    add(
        "--retries",
        type=values.whole_number(0, _MOST_RETRIES),
        default=0,
        metavar="N",
        help="if it fails, try it again so many times",
    )
    add("--requeue-at-limit", action="store_true", help="at its time limit, queue it again")


def spec_of(arguments: Namespace) -> JobSpec:
    command = arguments.command
    if command[:1] == ["--"]:
        command = command[1:]
    if arguments.sbatch is not None:
        command = [arguments.sbatch, *command]
    if not command:
        raise UserError("there is no command to run. Write: giveway run [OPTIONS] -- COMMAND")
    if arguments.detach and arguments.interactive:
        raise UserError("-d and -it cannot go together: a terminal needs you there. Drop one.")
    array, cap = arguments.array
    if cap and arguments.at_once not in (None, cap):
        raise UserError(f"--array has a cap of {cap}, and --at-once another. Drop one.")
    if "" in (arguments.output, arguments.checkpoint_dir):
        raise UserError("--output and --checkpoint-dir need a path, and one of them is empty.")
    checkpoint = "never" if arguments.checkpoint is None else arguments.checkpoint
    values.warn_if_no_unit(checkpoint)
    return JobSpec(
        command,
        name=arguments.name,
        team=arguments.team,
        tier=arguments.tier,
        **arguments.gpus,
        gpu_memory=arguments.gpu_memory,
        gpu_models=arguments.gpu_model,
        isolated=arguments.isolated,
        mig=arguments.mig,
        cpu=arguments.cpus or 0,
        memory=arguments.memory or 0,
        checkpoint=checkpoint,
        signal=getattr(arguments, "signal", DEFAULT_SIGNAL),
        grace=arguments.grace,
        time_limit=arguments.time_limit,
        deadline=arguments.deadline,
        escalate=arguments.escalate,
        interactive=arguments.interactive,
        requeue=not arguments.no_requeue,
        serving=arguments.serving,
        array=array,
        each=arguments.each,
        at_once=cap or arguments.at_once,
        after=arguments.after,
        after_any=arguments.after_any,
        begin=arguments.begin,
        retries=arguments.retries,
        requeue_at_limit=arguments.requeue_at_limit,
        checkpoint_dir=arguments.checkpoint_dir,
        output=arguments.output,
        env=dict(arguments.env) or None,
        on_exit=arguments.on_exit,
        sbatch=arguments.sbatch is not None,
        image=arguments.image,
        nodes=arguments.nodes,
        volumes=tuple(arguments.volume),
        pod_template=arguments.pod_template,
        job_namespace=arguments.job_namespace,
    )


def with_directives(spec: JobSpec, arguments: Namespace) -> JobSpec:
    from giveway._backends.sbatch.job import job_of_script

    # A spec cannot tell whether these were typed with their default values, or left out.
    flags = {"cpu": arguments.cpus, "memory": arguments.memory, "checkpoint": arguments.checkpoint}
    given = [field for field, value in flags.items() if value is not None]
    spec, warnings = job_of_script(spec, [*given, "signal"] if "signal" in arguments else given)
    for warning in warnings:
        warn(warning)
    return spec


def _gpu_memory(text: str) -> int:
    size = values.memory(text)
    if not size:
        raise ArgumentTypeError("it must be more than 0")
    return size


def _words(text: str) -> list[str]:
    """Split a command as a shell would, but expand nothing."""
    import shlex

    words = [text] if os.path.isfile(text) else shlex.split(text)
    if not words:
        raise ValueError("it has no command")
    return words
