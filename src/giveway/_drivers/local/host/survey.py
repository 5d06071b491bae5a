"""This module describes the machine as a server would have it, before there is one."""

import asyncio
import os

from giveway._drivers.local.host.machine import Machine
from giveway._drivers.local.host.visibility import Visibility
from giveway._model.resources import Node
from giveway._protocol.home import Home
from giveway._sources.nvml.reader import Nvml, NvmlReading


def survey_machine(home: Home, virtual_gpus: int | None) -> Node:
    """Return this machine's node. Unless its GPUs are virtual, this reads NVML."""

    async def survey() -> Node:
        nvml = Nvml()
        try:
            reading = await nvml.read() if virtual_gpus is None else NvmlReading()
        finally:
            await nvml.aclose()
        return await node_of(home, virtual_gpus, reading)

    return asyncio.run(survey())


async def node_of(home: Home, virtual_gpus: int | None, reading: NvmlReading) -> Node:
    machine = Machine(virtual_gpus, [])
    if virtual_gpus is None:
        await machine.keep_to(Visibility.of(os.environ, home), reading)
        machine.update(reading)
    return machine.node()
