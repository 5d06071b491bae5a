"""Where this installation's ledger is."""

import contextlib
import os

from giveway._protocol.home import find_home
from giveway._protocol.run_files import read_json


def own_ledger(*, of_cluster: bool = False) -> str:
    home, address = find_home(), os.environ.get("GIVEWAY_DATABASE")
    if not (address or of_cluster):
        with contextlib.suppress(OSError):
            remembered = (read_json(str(home.options)) or {}).get("database")
            address = remembered if isinstance(remembered, str) else None
    return address or str(home.cluster_ledger if of_cluster else home.ledger)
