from tests.audit.conftest import dump
from tests.local.conftest import machine

__all__ = ["dump", "machine"]
