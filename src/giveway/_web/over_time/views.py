"""This module answers the routes of the views over time, without holding up the scheduler."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from giveway._model.resources import ALL_MODELS, WHOLE
from giveway._protocol.errors import UserError
from giveway._service.fleet_forecast import FleetForecast
from giveway._service.monitoring import Monitoring
from giveway._service.reports import Report
from giveway._service.start_estimates import forecast_fleet
from giveway._store.ledger import series
from giveway._web.jobs.paced import Paced
from giveway._web.over_time import lanes, teams, timeline, use
from giveway._web.over_time.frame import HOUR, SPANS, WEEK, Present

_PAUSE_PER_SECOND_OF_WORK = 50
_LONGEST_PAUSE = 120.0
_FORECAST_AWAITED_FOR = 1.0
"""If a new one takes longer, the last one is shown."""


def _present_of(monitoring: Monitoring) -> Present:
    """Raises UserError while the ledger cannot be read."""
    writer = monitoring.ledger_writer
    if writer.problem or not writer.all_written_at:
        raise UserError(writer.problem or "The ledger is being opened.")
    engine = monitoring.engine
    gpus = engine.capacity.get(ALL_MODELS, 0) / WHOLE
    days = engine.policy.retention.ledger
    return Present(monitoring.source, writer.all_written_at, gpus, days, writer.is_shadow)


class ViewsOverTime:
    """The timelines of all lengths share one forecast, which is the costly part."""

    def __init__(self, monitoring: Monitoring) -> None:
        self._monitoring = monitoring
        self._ask = monitoring.ledger_writer.ask
        self._forecast = Paced(self._make_forecast, _PAUSE_PER_SECOND_OF_WORK, _LONGEST_PAUSE)

    def routes(self) -> dict[str, Callable[[], Awaitable[Report]]]:
        """Spans are few and have names, so that each answer can be cached."""
        return {
            "/teams/now.json": self.teams_now,
            **{f"/teams/{span}.json": partial(self.teams, span) for span in SPANS},
            **{f"/use/{span}.json": partial(self.use, span) for span in SPANS},
            **{f"/timeline/{span}.json": partial(self.timeline, span) for span in timeline.REACHES},
        }

    async def use(self, span: str) -> Report:
        present = _present_of(self._monitoring)
        return await self._ask(partial(use.build_use, present=present, span=span))

    async def teams_now(self) -> Report:
        return teams.teams_now(self._monitoring.engine)

    async def teams(self, span: str) -> Report:
        present = _present_of(self._monitoring)
        policy = self._monitoring.engine.policy
        return await self._ask(lambda ledger: teams.teams_over_time(ledger, present, span, policy))

    async def timeline(self, span: str) -> Report:
        monitoring = self._monitoring
        reach = timeline.REACHES[span]
        forecast = await self._forecast.get_surely(_FORECAST_AWAITED_FOR)
        present = _present_of(monitoring)
        since, until = forecast.at - reach, forecast.at + reach
        policy = monitoring.engine.policy
        date_ahead = monitoring.clock.date_ahead()
        recorded = await self._ask(
            lambda ledger: series.periods_between(ledger, present.source, since, forecast.at)
        )
        ahead = timeline.booked_periods(forecast, policy, until, date_ahead)
        periods = timeline.with_ended_periods([*ahead, *monitoring.drains.under_way], recorded)
        tiers = [tier.name for tier in policy.tiers]
        past = await self._ask(partial(timeline.read_past, present=present, reach=reach))
        report = await asyncio.to_thread(
            timeline.build_timeline, past, forecast, periods, tiers, reach
        )
        report |= {"since": since, "now": forecast.at, "until": until, "lanes": None}
        teams_now = teams.teams_now(monitoring.engine)["teams"]
        report["names"] = {"tier": tiers, "team": [team["name"] for team in teams_now]}
        report["date_ahead"] = round(date_ahead)

        nodes = monitoring.engine.nodes()
        if lanes.has_lanes(nodes):
            most = lanes.MOST_PAST_RUNS + 1
            ended = await self._ask(
                lambda ledger: series.ended_runs(ledger, present.source, since, forecast.at, most)
            )
            info = monitoring.driver_info
            shown = timeline.listed_periods(periods, forecast.at)
            rows = lanes.Lanes(nodes, knows_cards=info.knows_cards)
            report["lanes"] = rows.lay_out(ended, forecast, shown, until, info.job_name)
            report["reuses_ids"] = monitoring.job_source.reuses_ids
        return report

    async def _make_forecast(self) -> FleetForecast:
        now = self._monitoring.clock.now()
        # It reaches past the longest timeline, whose last step ends a little after that.
        until = now + WEEK + 2 * HOUR
        if other := self._monitoring.driver_info.other_forecast:
            return await other(until)
        return await forecast_fleet(self._monitoring.engine, now, until)
