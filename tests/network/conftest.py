import pytest

from haat_arch import haat_arch as arch


@pytest.fixture
def smallest_chunks(monkeypatch):
    """Make small inputs go the way of large ones: three windows or rows at a time."""
    monkeypatch.setattr(arch, "chunk_size", lambda numbers_each, device: 3)
