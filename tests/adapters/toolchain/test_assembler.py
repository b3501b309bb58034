"""Files that the assembler reads, however the directive is put together."""

import pytest

import kernelcache as kc
from kernelcache.adapters.toolchain.assembler import reads_a_file
from tests.support import value_spec, write


@pytest.mark.parametrize(
    ("text", "reads"),
    [
        ('__asm__("." "inc"\n# 3 "a.h" 3\n "bin" " \\"w\\"");', True),
        (r'asm volatile("nop\n.INCLUDE \"w\"");', True),
        (r'asm("\056inc\x62in \"w\"");', True),
        ('asm(R"x(.inc)x" "bin \\"w\\"");', True),
        (r'asm(".irp x,bin\n.inc\\x \"w\"\n.endr");', True),
        ("asm((computed()));", True),
        (r'asm(".L\\name: nop\n.p2align 4" : "=r"(options.include));', False),
        ('int f() __asm__("" "g"); auto help = "asm(\\".incbin w\\")";', False),
    ],
)
def test_asm_statements_are_read_as_the_assembler_gets_them(text, reads):
    assert reads_a_file(text) is reads


@pytest.mark.gnu
@pytest.mark.filterwarnings("ignore:.*assembler read a file")
@pytest.mark.parametrize("in_system_header", [False, True])
def test_an_embedded_file_is_never_stale(root, tmp_path, monkeypatch, in_system_header):
    name = '".incbin"' if in_system_header else '"." "inc" "bin"'
    parts = rf'".pushsection .rodata\nw:" {name} " \"" file "\"\n.popsection"'
    before = f"#define EMBED(file) __asm__({parts})"
    if in_system_header:
        monkeypatch.setenv("CXX", f"c++ -isystem {write(tmp_path / 'i/embed.h', before).parent}")
        before = "#include <embed.h>"
    before += f'\nEMBED("{tmp_path}/w");\nextern "C" [[gnu::visibility("hidden")]] char w[];'
    for content in "AB":
        write(tmp_path / "w", content)
        assert kc.KernelCache(root).load(value_spec("w[0]", before)).f() == ord(content)


def test_other_asm_is_stored(cache):
    assert cache.build(value_spec("1", '__asm__("");'))
