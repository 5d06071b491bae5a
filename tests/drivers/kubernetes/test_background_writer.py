"""Work that can be put off waits for a lull between binds and evictions, but not for ever."""

import asyncio
import math

from giveway._drivers.kubernetes.background_writer import BackgroundWriter


async def let_others_run():
    for _ in range(10):
        await asyncio.sleep(0)


def test_gap_between_an_eviction_and_its_bind_is_no_lull():
    async def story():
        writer = BackgroundWriter(api=None)
        with writer.urgent_write():
            lull = asyncio.create_task(writer.wait_for_lull(at_most=math.inf))
            await let_others_run()
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        with writer.urgent_write():
            await let_others_run()
            assert not lull.done()
        await lull

    asyncio.run(story())


def test_nothing_waits_when_nothing_is_urgent():
    async def story():
        lull = asyncio.create_task(BackgroundWriter(api=None).wait_for_lull(at_most=math.inf))
        await asyncio.sleep(0)
        assert lull.done()

    asyncio.run(story())
