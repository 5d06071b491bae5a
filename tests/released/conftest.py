from tests.local.conftest import machine

__all__ = ["machine"]
