from tests.drivers.local.conftest import library, machine, set_cards

__all__ = ["library", "machine", "set_cards"]
