from tests.audit.conftest import dump
from tests.drivers.local.conftest import machine

__all__ = ["dump", "machine"]
