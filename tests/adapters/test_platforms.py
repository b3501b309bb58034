"""The platform interface: adding one, importing few, and architectures as ABI."""

import json

import pytest

from kernelcache.adapters import machine, platforms, targets
from kernelcache.adapters.cuda.architectures import from_dotted, from_flag
from kernelcache.base.versions import parse_version
from tests.support import run_python, write

TOY = """
from kernelcache.adapters.platforms import Target
from kernelcache.adapters.shared_library.recipe import NativePlatform


class Toy(NativePlatform):
    backends = {"ctypes": "kernelcache.adapters.backends.ctypes_backend:Ctypes"}
    suffixes = (".toy",)

    def respell(self, text):
        return "toy" if text == "plaything" else None

    def resolve(self, target, watch):
        return target if target.archs else Target("toy", ("4",))

    def abi(self, target):
        return {"arch": target.archs[0]}, {}

    def target_flags(self, target):
        return [f"-DLANES={target.archs[0]}"]

    def mismatch(self, target):
        return "this toy has 8 lanes; ask for fewer" if int(target.archs[0]) > 8 else None

    def devices(self):
        return ["toy: 8 lanes"]


PLATFORM = Toy
"""


def test_a_platform_is_one_new_folder(tmp_path):
    write(tmp_path / "more/toy/platform.py", TOY)
    source = write(tmp_path / "k.toy", "int lanes() { return LANES; }")
    code = """
        import kernelcache.adapters
        kernelcache.adapters.__path__.append(sys.argv[1])
        for target in (None, "plaything", "toy:8,8", "toy:16,16"):
            try:
                module = kc.KernelCache().load(
                    kc.KernelSpec(Path(sys.argv[2]), functions=["lanes"], target=target)
                )
                print(module.lanes(), module.cache_info.origin)
            except kc.LoadError as error:
                print(error)
        from kernelcache.cli import main
        sys.argv[1:] = ["doctor", "--json"]
        main()
    """
    *loads, doctor = run_python(code, tmp_path / "more", source).stdout.split("\n", 4)
    assert loads[:3] == ["4 built", "4 disk", "8 built"] and "this toy has 8 lanes" in loads[3]
    report = json.loads(doctor)
    assert "toy: 8 lanes" in report["devices"]
    assert [row["available"] for row in report["backends"] if row["target"] == "toy"] == [True]


def test_a_cpu_hit_imports_no_other_platform(tmp_path):
    code = """
        print(kc.load(Path(sys.argv[1]), functions=["f"], backend="ctypes").cache_info.origin)
        print(*sys.modules)
    """
    source = write(tmp_path / "k.cpp", "int f() { return 1; }")
    run_python(code, source)
    origin, *modules = run_python(code, source).stdout.split()
    unwanted = ("kernelcache.adapters.cuda", "kernelcache.adapters.metal", "importlib.metadata")
    assert origin == "disk" and not [name for name in modules if name.startswith(unwanted)]


@pytest.mark.parametrize(
    ("text", "target", "device"),
    [
        (" CPU:x86_64_v3", "cpu:x86-64-v3", None),
        ("sm_90a,sm80", "cuda:sm_80,sm_90a", None),
        ("cuda:sm_90,cuda:sm_90", "cuda:sm_90", None),
        ("cuda:1", "cuda", 1),
        ("mps:0", "metal", 0),
        ("wasm:b, a", "wasm:a,b", None),
    ],
)
def test_spellings(text, target, device):
    assert (str(targets.parse(text)), targets.parse(text).device) == (target, device)


def test_architectures_as_abi():
    abi, compatible = platforms.find("cuda").abi(targets.parse("cuda:sm_86"))
    built = ["sm_80", "sm_89", "compute_75", "sm_75,sm_86", "sm_90", "later_1", ""]
    assert abi == {"arch": "sm_86"}
    assert list(filter(compatible["arch"], built)) == ["sm_80", "compute_75", "sm_75,sm_86"]


def test_what_a_frameworks_target_assumes_of_the_machine():
    def assumed(target):
        return dict(machine.needs_of_files(target).abi.items() - machine.needs().abi.items())

    for target in ("cpu", "cuda", "cuda:1", "cuda:odd", "metal", "hip", "hip:0"):
        assert assumed(target) == {}
    assert assumed("cpu:native") == machine.this_machine("cpu")
    assert [assumed("sm_86"), assumed("hip:gfx942")] == [{"arch": "sm_86"}, {"arch": "gfx942"}]


def test_other_tools_names_for_architectures():
    assert from_dotted("9.0a+PTX") == ["sm_90a", "compute_90a"] and not from_dotted("Hopper")
    assert from_flag("sm_90a") == ["sm_90a", "compute_90a", "compute_90"]
    assert from_flag("arch=compute_80,code=[sm_80,compute_80]") == ["sm_80", "compute_80"]
    assert not from_flag("arch=compute_80,code=sm_90") and not from_flag("native")


def test_versions():
    assert parse_version("2.13.0+cu130") == (2, 13, 0) and parse_version("musl") == ()
    assert parse_version("tvm-ffi 0.1.11rc2", 2) == (0, 1)
