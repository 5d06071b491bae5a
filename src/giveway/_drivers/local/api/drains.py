"""This module checks and applies a request to close GPUs to new jobs, or to open them again."""

import logging

from giveway._drivers.local.api import requests
from giveway._drivers.local.api.refusals import raise_if_not_stored
from giveway._drivers.local.driver import LocalDriver
from giveway._drivers.local.host.users import User
from giveway._protocol.errors import UserError

log = logging.getLogger(__name__)


def drain(driver: LocalDriver, caller: User, request: requests.Drain) -> None:
    caller.must_manage_gpus(driver.loop.engine.policy, "drain a GPU")
    slots = driver.machine.slots
    for number in request.gpus:
        if not (0 <= number < len(slots) and slots[number].is_served):
            raise UserError(f"there is no GPU {number}. 'giveway status' lists their numbers.")
    driver.set_drained([slots[number].device for number in request.gpus], request.drained)
    log.info("%s %s GPUs %s", caller.name, "drained" if request.drained else "opened", request.gpus)
    raise_if_not_stored(driver, f"the GPUs are {'drained' if request.drained else 'open'}")
