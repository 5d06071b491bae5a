"""The Unix socket: who is calling, and which code answers."""

import asyncio
import contextlib
import json
import logging
from collections import Counter
from collections.abc import Callable
from typing import assert_never

from giveway._drivers.local import reports, requests, start_estimates
from giveway._drivers.local.callers import Caller
from giveway._drivers.local.commands import Commands
from giveway._drivers.local.dashboard import Dashboard
from giveway._drivers.local.driver import Driver
from giveway._policy.prices import Prices
from giveway._protocol import sockets
from giveway._protocol.errors import NOT_ALLOWED, TRY_AGAIN, UserError
from giveway._service.reports import Report
from giveway._service.usage_report import usage_report
from giveway._store.records import JobRecord

log = logging.getLogger(__name__)

_SEND_WITHIN = 30.0
_MOST_CONNECTIONS_OF_A_USER = 2000


class Api:
    def __init__(
        self, driver: Driver, dashboard: Dashboard, automatic: bool, shut_down: Callable[[], None]
    ) -> None:
        self._driver, self._automatic, self._shut_down = driver, automatic, shut_down
        self._commands, self._dashboard = Commands(driver), dashboard
        self._connections: Counter[int] = Counter()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        _, uid, gid = sockets.peer_of(writer.get_extra_info("socket"))
        self._connections[uid] += 1
        try:
            with contextlib.suppress(ConnectionError, TimeoutError, asyncio.CancelledError):
                reply = await self._reply(Caller.of(uid, gid), reader)
                writer.write(json.dumps(reply).encode() + b"\n")
                await asyncio.wait_for(writer.drain(), _SEND_WITHIN)
        finally:
            self._connections[uid] -= 1
            writer.close()

    async def _reply(self, caller: Caller, reader: asyncio.StreamReader) -> Report:
        try:
            if not caller.is_admin and not self._driver.home.is_shared:
                raise UserError("this server is private to the user who started it.", NOT_ALLOWED)
            if self._connections[caller.uid] > _MOST_CONNECTIONS_OF_A_USER:
                raise UserError("you have too many commands open. Use 'run -d'.", TRY_AGAIN)
            try:
                raw = json.loads(await asyncio.wait_for(reader.readline(), _SEND_WITHIN))
            except (ValueError, RecursionError):
                raise UserError("a request must be one line of JSON, of up to 16 MiB.") from None
            return await self._answer(caller, requests.parse_request(raw))
        except UserError as error:
            return {"error": str(error), "exit_code": error.exit_code}
        except (ConnectionError, TimeoutError):
            raise
        except Exception:
            log.exception("failed to answer %s", caller.name)
            return {"error": "the server failed to answer. Its log has the cause.", "exit_code": 70}

    async def _answer(self, caller: Caller, request: requests.AnyRequest) -> Report:
        driver, commands = self._driver, self._commands
        match request:
            case requests.Hello():
                return reports.server_report(driver) | {"automatic": self._automatic}
            case requests.Status():
                return reports.status_report(driver, caller, request.all)
            case requests.Why():
                record = commands.find(request.job)
                story = reports.story_report(driver, caller, record)
                return story | {"outlook": await start_estimates.of_waiting(driver, record.id)}
            case requests.Submit(dry_run=True):
                job, warnings = commands.job_of(caller, request)
                return await start_estimates.of_newcomer(driver, job) | {"warnings": warnings}
            case requests.Watch():
                return await self._watch(caller, request)
            case requests.Submit():
                record, warnings = commands.submit(caller, request)
                return self._changed(caller, record, *warnings)
            case requests.Cancel() | requests.Update() | requests.Snooze():
                return self._changed(caller, commands.change(caller, request))
            case requests.Statement():
                return await self._statement(request)
            case requests.DashboardLink():
                return {"link": await self._dashboard.link()}
            case requests.Drain():
                commands.drain(caller, request)
                return {"gpus": reports.gpu_reports(driver)}
            case requests.Shutdown():
                caller.must_be_admin("stop the server")
                self._shut_down()
                return {"running": len(driver.runs), "live": len(driver.journal.jobs)}
            case _:
                assert_never(request)

    async def _statement(self, request: requests.Statement) -> Report:
        books, now = self._driver.overseer.ledger_writer, self._driver.clock.now()
        await books.write(everything=True)
        prices = Prices(*request.prices) if request.prices else None
        period = (request.since, request.until, now)
        return await books.ask(lambda ledger: usage_report(ledger, *period, request.by, prices))

    def _changed(self, caller: Caller, record: JobRecord, *warnings: str) -> Report:
        loop = self._driver.loop
        problems = filter(None, (self._driver.store_problem, loop.policy_file.problem))
        job = reports.job_report(self._driver, caller, record)
        return {"job": job, "warnings": [*warnings, *problems]}

    async def _watch(self, caller: Caller, request: requests.Watch) -> Report:
        record = self._commands.find(request.job)
        if request.for_output:
            caller.must_own(record, "read its output")
        if request.revision == _revision(record) and record.ended_at is None:
            await self._driver.next_decision_on(record.id, request.within)
        return {
            "job": reports.job_report(self._driver, caller, record),
            "revision": _revision(record),
        }


def _revision(record: JobRecord) -> str:
    return f"{record.state} {record.attempts} {record.reason and record.reason.kind}"
