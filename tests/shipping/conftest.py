import pytest

from kernelcache.shipping import keys
from tests.support import need_package, servers


@pytest.fixture(autouse=True)
def no_real_cloud(monkeypatch):
    servers.point_clouds_at(f"http://{servers.HOST}:{servers.free_ports(1)[0]}", monkeypatch)


@pytest.fixture
def key(tmp_path):
    """The path of a secret key; its public key is beside it."""
    need_package("cryptography")
    keys.generate(tmp_path / "ci.key")
    return tmp_path / "ci.key"
