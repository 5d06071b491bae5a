from tests.drivers.local.conftest import machine

__all__ = ["machine"]
