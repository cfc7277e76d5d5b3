import pytest


@pytest.fixture
def default_server(server, monkeypatch):
    """A step that needs a new program asks this one."""
    monkeypatch.setenv("MESHPLAN_SERVER", server.address)
