"""This module applies an exported policy to a real Slurm, and reads it back."""

import re
import subprocess
import time

from msgspec.structs import replace

from giveway import whatif
from giveway._policy.load import parse_policy
from giveway._policy.slurm import may_use_qos
from giveway.whatif._export.differences import values_of
from giveway.whatif._export.export import export_policy
from giveway.whatif._quotas.slurm_reservations import RESERVATIONS_COMMAND
from tests.support import giveway

SAVE = f"""
sacctmgr dump test file=accounts.cfg
sacctmgr -P show qos > slurm.txt
sacctmgr -P show qos format=Name,Description >> slurm.txt
{RESERVATIONS_COMMAND} >> slurm.txt
scontrol show config >> slurm.txt
"""


def run_export(slurm, text, *options, user=None):
    """Run the script as it is printed, and return what `subprocess.run` does."""
    (slurm.folder / "policy.yaml").write_text(text)
    printed = giveway("export", "slurm", slurm.folder / "policy.yaml", *options)
    assert printed.returncode == 0, printed
    (slurm.folder / "apply.sh").write_text(printed.stdout)
    return subprocess.run(
        ["sh", "apply.sh"],
        cwd=slurm.folder,
        env=slurm.environment,
        user=user,
        text=True,
        capture_output=True,
    )


def settings_in(done):
    """Return the lines for slurm.conf that a script has printed."""
    assert done.returncode == 0, done.stdout + done.stderr
    return dict(re.findall(r"(?m)^(\w+)=(\S+)$", done.stdout))


def read_back(slurm):
    slurm.run("sh", "-ec", SAVE)
    return whatif.policy_from([slurm.folder / "accounts.cfg", slurm.folder / "slurm.txt"])


def unlisted_changes(text, text_read_back, gpus_per_node=None):
    """Return the keys that came back with another meaning, though the export did not list them."""
    policy, back = parse_policy(text), parse_policy(text_read_back)
    export = export_policy(policy, time.time(), gpus_per_node)
    listed = {key for difference in export.differences for key in difference.keys}
    teams = [account.name for account in export.accounts]
    before, after = (_meaning(each, teams) for each in (policy, back))

    def is_listed(key):
        section, _, rest = key.partition(".")
        name, _, field = rest.rpartition(".")
        if section == "reservations":
            # An entry that is left out, or becomes one for each period, is not under its own name.
            place = f"reservations.{re.sub('-[0-9]{8}$', '', name)}"
            if listed & {f"{place}.cards", f"{place}.until"}:
                return True
            return key in listed or (field == "nodes" and f"{place}.gpus" in listed)
        if section == "users" and f"user_defaults.{field}" in listed:
            return name not in policy.users
        if section == "teams" and field == "users":
            return f"teams.{name}.groups" in listed
        return key in listed

    return {
        key: (before.get(key), after.get(key))
        for key in before.keys() | after.keys()
        if before.get(key) != after.get(key) and not is_listed(key)
    }


def _meaning(policy, teams):
    """Return each key's value, in a form that is the same for the same meaning."""

    policy = replace(policy, teams=policy.teams | {name: policy.team(name) for name in teams})
    values = {key: value for _, key, value, default in values_of(policy) if value != default}
    values["order of tiers"] = [tier.name for tier in policy.tiers]
    values["names of teams"] = sorted(policy.teams)
    for tier in policy.tiers:
        allowed = [team for team in ("", *teams) if may_use_qos(policy, team, tier)]
        values[f"tiers.{tier.name}.teams"] = allowed
    for name, team in policy.teams.items():
        values[f"teams.{name}.users"] = sorted(team.users)
    for name, entry in policy.reservations.items():
        if not entry.repeat:
            values.pop(f"reservations.{name}.time_zone")
    return values
