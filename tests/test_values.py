"""The public values that users construct."""

import dataclasses
from pathlib import Path

import pytest

import kernelcache as kc


def test_the_public_values_check_their_arguments():
    assert kc.Source("a.c", "x") == kc.Source(name="a.c", text="x", folder=None)
    assert kc.Library("a") == dataclasses.replace(kc.Library(Path("b")), path=Path("a"))
    for wrong in (lambda: kc.Source("a.c"), lambda: kc.Library("a", {}), lambda: kc.Library(a=1)):
        with pytest.raises(TypeError):
            wrong()
