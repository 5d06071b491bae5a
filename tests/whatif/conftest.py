import pytest


@pytest.fixture
def file(tmp_path):
    """Writes a file, and gives its name."""

    def write(content, name="history"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return write
