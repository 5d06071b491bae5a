"""This module makes a usage report from Slurm's accounts, for a cluster that has no ledger."""

from collections import defaultdict
from collections.abc import Sequence

from giveway._model.doubts import Doubt, DoubtKind, Figure
from giveway._model.resources import WHOLE
from giveway._policy.prices import Prices
from giveway._policy.schema import Policy
from giveway._policy.slurm import team_of_job, tier_of_qos
from giveway._protocol.units import count_of
from giveway._service.metering.usage_report import report_of_accounts
from giveway._service.reports import Report
from giveway._slurm.runs import Run
from giveway._sources.slurm.gpus import counts_of_job, sizes_of
from giveway._sources.slurm.runs import period_of
from giveway._sources.slurm.state import SlurmState
from giveway._store.ledger.reading import Account, Totals

_ONLY_SACCT = "These figures are from sacct, which does not know what was used, borrowed or redone."


def slurm_usage_report(
    state: SlurmState, since: float, until: float, by: Sequence[str], policy: Policy
) -> Report:
    """Return a report with the keys of a ledger's, and `notes`."""
    assert state.accounts
    nodes = {node.name: node for node in state.nodes.nodes} if state.nodes else {}
    runs = state.accounts.runs
    # Slurm sets the time of submission again when it requeues a job.
    submitted: dict[str, float] = {}
    for run in sorted(runs, key=lambda run: run.submit or 0):
        submitted.setdefault(_job_of(run), run.submit or 0)

    accounts: dict[Account, Totals] = defaultdict(
        lambda: Totals(is_borrowing_known=False, is_redone_known=False)
    )
    requeued = 0
    for run in runs:
        start, end = period_of(run)
        if start >= until or end < since:
            continue
        account = Account(
            team_of_job(policy, run.account, run.user),
            run.user or "unknown",
            tier_of_qos(policy, run.qos, run.partition) or run.qos or "unknown",
        )
        if "job" in by:
            job = _job_of(run)
            account = account._replace(
                job=job, name=run.name or None, source=state.name, submitted_at=submitted[job]
            )
        totals = accounts[account]
        hours = (min(end, until) - max(start, since)) / 3600
        for model, gpus in sizes_of(counts_of_job(run.tres, run.nodelist, nodes)).items():
            totals.hours["held"][model] += hours * gpus / WHOLE
        if start >= since:
            _add_start(totals, max(0, start - (run.eligible or run.submit or start)))
        if run.state == "PREEMPTED" and end < until:
            totals.preemptions += 1
        requeued += run.state == "REQUEUED" and end < until

    doubts = [Doubt(DoubtKind.JOBS_MISSING, [Figure.HELD], gap) for gap in state.accounts.gaps]
    prices = Prices.of_policy(policy)
    report = report_of_accounts(accounts, accounts, {}, since, until, by, prices, doubts)
    notes = [_ONLY_SACCT, *state.accounts.notes]
    if requeued:
        notes.append(
            f"Preemptions leave out {count_of(requeued, 'run')} that sacct shows as REQUEUED, as "
            "it does a preempted job that requeues itself."
        )
    return report | {"notes": notes}


def _job_of(run: Run) -> str:
    """An array is one line, as a sweep is. So is a heterogeneous job."""
    return run.id.partition("_")[0].partition("+")[0]


def _add_start(totals: Totals, waited: float) -> None:
    totals.runs += 1
    totals.waits += 1
    totals.waited += waited
    totals.longest_wait = max(totals.longest_wait, waited)
