import pytest

from tests.support import REPOSITORY, run_python


@pytest.fixture
def on_gpus(fake_driver):
    """Runs code in a process whose driver reports GPUs of these capabilities."""

    def run(gpus, code, *args, **variables):
        found = {"FAKE_GPUS": gpus, "LD_LIBRARY_PATH": fake_driver}
        return run_python(code, *args, cwd=REPOSITORY, **found, **variables).stdout.splitlines()

    return run
