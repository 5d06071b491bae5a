"""This module serves the Unix socket. A connection carries one line of JSON each way."""

import asyncio
import contextlib
import json
import logging
import os
import select
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import assert_never

from giveway._drivers.local.api import (
    changes,
    drains,
    mig_layouts,
    reports,
    requests,
    start_estimates,
    submissions,
)
from giveway._drivers.local.api.repeats import Repetition
from giveway._drivers.local.api.reports import LiveJobReports
from giveway._drivers.local.api.submitter import Submitter
from giveway._drivers.local.api.targets import Target, add_sub_teams, choose, find
from giveway._drivers.local.driver import LocalDriver
from giveway._drivers.local.host.users import User
from giveway._policy.prices import Prices
from giveway._protocol import sockets
from giveway._protocol.errors import NOT_ALLOWED, TRY_AGAIN, UserError
from giveway._protocol.periods import periods_of
from giveway._service.lazy_dashboard import LazyDashboard
from giveway._service.metering.usage_report import usage_report
from giveway._service.start_estimates import deadline_verdicts, tell_engine

log = logging.getLogger(__name__)

Reply = Mapping[str, object]

_IO_TIMEOUT = 30.0
_MAX_CONNECTIONS_PER_USER = 2000


class RequestHandler:
    """This identifies each caller, and passes the request to the code that answers it."""

    def __init__(
        self,
        driver: LocalDriver,
        dashboard: LazyDashboard,
        automatic: bool,
        shut_down: Callable[[], None],
    ) -> None:
        self._driver = driver
        self._dashboard = dashboard
        self._automatic = automatic
        self._shut_down = shut_down
        self._connections: Counter[int] = Counter()
        """How many connections each uid has open."""

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answer one connection. The kernel says who the caller is."""
        pid, uid, gid = sockets.peer_of(writer.get_extra_info("socket"))
        self._connections[uid] += 1
        try:
            with contextlib.suppress(ConnectionError, TimeoutError, asyncio.CancelledError):
                reply = await self._reply(User.look_up(uid, gid), pid, reader, writer)
                writer.write(json.dumps(reply).encode() + b"\n")
                await asyncio.wait_for(writer.drain(), _IO_TIMEOUT)
        finally:
            self._connections[uid] -= 1
            writer.close()

    async def _reply(
        self, caller: User, pid: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> Reply:
        """Return the answer to a request, or the error to show in its place."""
        try:
            self._check_access(caller)
            request = await _read_request(reader)
            if _has_hung_up(writer):
                # It has told its user that the request failed, who may well have made it again.
                raise ConnectionAbortedError
            return await self._dispatch(caller, pid, request)
        except UserError as error:
            return {"error": str(error), "exit_code": error.exit_code}
        except (ConnectionError, TimeoutError):
            raise
        except Exception:
            log.exception("failed to answer %s", caller.name)
            message = "the server failed to answer. Its log has the cause."
            return {"error": message, "exit_code": os.EX_SOFTWARE}

    def _check_access(self, caller: User) -> None:
        if not caller.is_admin and not self._driver.home.is_shared:
            raise UserError("this server is private to the user who started it.", NOT_ALLOWED)
        if self._connections[caller.uid] > _MAX_CONNECTIONS_PER_USER:
            raise UserError(
                "you have too many giveway commands running at once. "
                "Submit with 'giveway run -d', which does not stay connected.",
                TRY_AGAIN,
            )

    async def _dispatch(self, caller: User, pid: int, request: requests.AnyRequest) -> Reply:
        driver = self._driver
        if isinstance(request, requests.Status | requests.Select):
            add_sub_teams(request.wanted, driver.loop.engine.policy)
        match request:
            case requests.Hello():
                return {**reports.server_report(driver), "automatic": self._automatic}
            case requests.Status():
                return reports.status_report(driver, caller, request)
            case requests.Select():
                return {"jobs": choose(driver.journal, request.jobs, request.wanted)}
            case requests.Why():
                return await self._why(caller, find(driver.journal, request.job))
            case requests.Watch():
                return await self._watch(caller, request)
            case requests.Submit():
                return await self._submit(caller, pid, request)
            case requests.JobChange():
                warnings = changes.apply(driver, caller, request)
                return self._job_reply(caller, find(driver.journal, request.job), warnings)
            case requests.Repeat():
                return self._repeat(caller, request)
            case requests.UsageReport():
                return await self._usage_report(request)
            case requests.DashboardLink():
                return {"link": await self._dashboard.link()}
            case requests.Drain() | requests.ChangeMig():
                return self._change_gpus(caller, request)
            case requests.Shutdown():
                caller.must_be_admin("stop the server")
                self._shut_down()
                uncreated = sum(len(tasks.uncreated) for tasks in driver.journal.sweeps.values())
                return {
                    "pid": os.getpid(),
                    "running": len(driver.executor.runs),
                    "live": len(driver.journal.jobs) - len(driver.journal.sweeps) + uncreated,
                    "next_period": next(iter(driver.loop.calendar()), None),
                    "unstored": bool(driver.store_problem or driver.home_problem),
                }
            case _:
                assert_never(request)

    async def _why(self, caller: User, target: Target) -> Reply:
        story = LiveJobReports(self._driver, caller).story(target)
        engine = self._driver.loop.engine
        as_judged = engine.job(target.record.id)
        if story["state"] in ("running", "waiting"):
            job_ids = {*target.live_ids()}
            story["periods"] = periods_of(self._driver.loop.calendar(), job_ids)
        story["outlook"] = outlook = await start_estimates.estimate(self._driver, target)
        if deadline := story["deadline"]:
            # A sweep's outlook is that of its next task alone.
            verdict = outlook.get("deadline") if outlook and not target.group else None
            if verdict is None:
                verdicts = await deadline_verdicts(self._driver.monitoring, [target.record.id])
                verdict = verdicts.get(target.record.id)
            if verdict and not target.has_ended:
                deadline["verdict"] = verdict
            if verdict and as_judged:
                # What this user is told must hold in `status` too, from this moment on.
                tell_engine(self._driver.monitoring, [as_judged.job], {as_judged.job.id: verdict})
                if (
                    (view := engine.job(as_judged.job.id))
                    and view.deadline
                    and not target.has_ended
                ):
                    deadline["state"] = view.deadline.state
        return story

    def _change_gpus(self, caller: User, request: requests.Drain | requests.ChangeMig) -> Reply:
        if isinstance(request, requests.ChangeMig):
            mig_layouts.apply(self._driver, caller, request)
            return {}
        result = drains.apply(self._driver, caller, request)
        return {**result, "gpus": reports.gpu_reports(self._driver)}

    def _repeat(self, caller: User, request: requests.Repeat) -> Reply:
        repetition = Repetition(self._driver, caller, request)
        if request.dry_run:
            return {"folders": repetition.named_checkpoint_folders()}
        return {**repetition.carry_out(), "warnings": repetition.warnings}

    async def _submit(self, caller: User, pid: int, request: requests.Submit) -> Reply:
        if request.dry_run:
            async with self._driver.estimating:
                record, warnings = submissions.build_record(self._driver, caller, request)
                return {**await start_estimates.dry_run(self._driver, record), "warnings": warnings}
        # The jobs of a server that someone set up, or that has several users, inherit from it.
        if not self._automatic or self._driver.home.is_shared:
            return self._job_reply(caller, *submissions.submit(self._driver, caller, request, {}))
        submitter = Submitter(pid, request.environment)
        if submitter.would_start_a_better_server:
            log.info("stopping, for a server with fewer limits to take over")
            self._shut_down()
            raise ConnectionAbortedError  # With no answer, the client starts one and asks again.
        target, warnings = submissions.submit(self._driver, caller, request, submitter.surroundings)
        return self._job_reply(caller, target, [*warnings, *submitter.warnings()])

    async def _usage_report(self, request: requests.UsageReport) -> Reply:
        writer = self._driver.monitoring.ledger_writer
        now = self._driver.clock.now()
        await writer.write(everything=True)
        prices = Prices(*request.prices) if request.prices else None
        report = await writer.ask(
            lambda ledger: usage_report(
                ledger, request.since, request.until, now, request.by, prices
            )
        )
        if problem := writer.problem or self._driver.store_problem:
            return {**report, "warnings": [f"this report lacks the latest usage: {problem}"]}
        return report

    def _job_reply(self, caller: User, target: Target, warnings: Sequence[str] = ()) -> Reply:
        """Report a job that was just changed, with any problem that may hold the change up."""
        problems = (self._driver.writing_problem(), self._driver.loop.policy_file.problem)
        return {
            "job": LiveJobReports(self._driver, caller).report(target),
            "warnings": [*warnings, *filter(None, problems)],
        }

    async def _watch(self, caller: User, request: requests.Watch) -> Reply:
        driver = self._driver
        target = find(driver.journal, request.job)
        if request.for_output:
            caller.must_own(target.record, "read its output")
        deadline = driver.clock.now() + request.within
        while request.revision == _revision(driver, target) and not target.has_ended:
            if (left := deadline - driver.clock.now()) <= 0:
                break
            await driver.wait_for_decision(
                target.tasks.record.id if target.tasks else target.id, left
            )
            target = find(driver.journal, request.job)
        problems = (driver.writing_problem(), driver.executor.problem_of(target.id))
        return {
            "job": LiveJobReports(driver, caller).report(target),
            "revision": _revision(driver, target),
            "warnings": list(filter(None, problems)),
        }


async def _read_request(reader: asyncio.StreamReader) -> requests.AnyRequest:
    try:
        raw = json.loads(await asyncio.wait_for(reader.readline(), _IO_TIMEOUT))
    except (ValueError, RecursionError):
        raise UserError("a request must be one line of JSON, of up to 16 MiB.") from None
    return requests.parse_request(raw)


def _has_hung_up(writer: asyncio.StreamWriter) -> bool:
    if writer.is_closing():
        return True
    poller = select.poll()
    poller.register(writer.get_extra_info("socket"), select.POLLHUP)
    return bool(poller.poll(0))


def _revision(driver: LocalDriver, target: Target) -> str:
    """Return a string that changes whenever a client that follows the job has something to show.

    A sweep's counts are not in it, since they can change many times a second.
    """
    record = target.record
    reason_kind = record.reason.kind if record.reason else None
    revision = f"{target.state} {record.progress.attempts} {reason_kind}"
    view = driver.loop.engine.job(record.id) if record.spec.deadline else None
    return f"{revision} {view.tier} {view.deadline.state}" if view and view.deadline else revision
