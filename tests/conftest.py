import os
import signal
import subprocess
import sys

import hypothesis
import pytest

import kernelcache as kc
from kernelcache import default
from kernelcache.adapters import platforms
from kernelcache.remote import signing
from tests.support import REPOSITORY, CountingCompiler, need_package, need_program, servers

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
# A shell starts its background jobs with these ignored, and every child would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not platforms.find("cuda").architectures():
        pytest.skip("an NVIDIA GPU is absent")
    for mark in item.iter_markers("needs"):
        need_package(*mark.args)
    if sys.platform == "darwin" and item.get_closest_marker("gnu"):
        pytest.skip("GNU's compiler and linker are absent")


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """Each test has its own default cache, and sees none of the user's settings."""
    for name in [name for name in os.environ if name.startswith("KERNELCACHE_")]:
        monkeypatch.delenv(name)
    # torch.compile in this process sets it, and would send every later subprocess to one folder.
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    monkeypatch.setenv("KERNELCACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setattr(default, "_made", [])
    return tmp_path / "cache"


@pytest.fixture
def cache(root):
    return kc.KernelCache(root)


@pytest.fixture
def cxx(tmp_path, monkeypatch):
    """Sets CXX to a wrapper that counts compiles. Ask for it before `cache`."""
    compiler = CountingCompiler(tmp_path / "bin")
    monkeypatch.setenv("CXX", str(compiler.path))
    return compiler


@pytest.fixture(scope="session")
def fake_driver(tmp_path_factory):
    if sys.platform == "darwin":
        pytest.skip("a loader that reads LD_LIBRARY_PATH is absent")
    folder = tmp_path_factory.mktemp("driver")
    source = REPOSITORY / "tests/support/fake_driver.cpp"
    command = [need_program("c++"), "-shared", "-fPIC", source, "-o", folder / "libcuda.so.1"]
    subprocess.run(command, check=True)
    return folder


@pytest.fixture
def precompiling_at_once(monkeypatch):
    """The second kernel with an opening precompiles it, and waits for that."""
    monkeypatch.setattr("kernelcache.adapters.shared_library.cxx._HABIT", 0)
    monkeypatch.setattr("kernelcache.base.capacity.Capacity.has_room", lambda *_: False)


@pytest.fixture(autouse=True)
def no_real_cloud(monkeypatch):
    servers.point_clouds_at(f"http://{servers.HOST}:{servers.free_ports(1)[0]}", monkeypatch)


@pytest.fixture
def key(tmp_path):
    """The path of a secret key; its public key is beside it."""
    need_package("cryptography")
    signing.generate(tmp_path / "ci.key")
    return tmp_path / "ci.key"
