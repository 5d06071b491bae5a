import os

import pytest

from giveway._protocol import memfd


@pytest.mark.parametrize("memory", ["/dev/shm", "/nowhere"])
def test_secret_is_in_a_private_file_with_no_name_on_any_python(monkeypatch, memory):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setattr(memfd, "_IN_MEMORY", memory)

    with memfd.memory_file(b"secret") as file:
        found = os.fstat(file.fileno())

        assert os.read(file.fileno(), 10) == b"secret"
        assert (found.st_nlink, found.st_mode & 0o777) == (0, 0o600)
