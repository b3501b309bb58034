"""Metal source to a shared library that executes it, by way of g++.

It accepts invalid Metal and hides races: it tests binding and geometry, not Apple's compiler. It
shares no code with kernelcache's reading of declarations, and imports only the standard library,
since the xcrun double runs it in a process of its own.
"""

import hashlib
import json
import os
import re
import struct
import subprocess

HERE = os.path.dirname(os.path.abspath(__file__))
HEADER_BYTES = 88

_ATTRIBUTE = re.compile(r"\[\[.*?\]\]")
_KERNEL = re.compile(
    r"(?:\[\[\s*kernel\b(?P<attributes>.*?)\]\]|\bkernel)\s+void\s+(?P<name>\w+)\s*"
    r"\((?P<parameters>[^{;]*)\)\s*\{"
)
_FLAGS = [
    "-std=c++20",
    "-O1",
    "-fno-strict-aliasing",
    "-ffp-contract=off",
    "-shared",
    "-fPIC",
    "-w",
]


class Rejected(Exception):
    """Holds the compiler's messages."""


class Compiler:
    """`folder` keeps the libraries, so that each text is compiled once in a test run."""

    def __init__(self, gxx, folder):
        self.gxx = gxx
        self.folder = folder

    def preprocess(self, arguments, text=None, cwd=None):
        own = ["-nostdinc", "-isystem", f"{HERE}/include", "-D__METAL__", "-D__METAL_VERSION__=310"]
        return self._run(["-E", "-x", "c++", *own, *arguments], text, cwd)

    def build(self, preprocessed):
        """A JSON value with the library's path and its kernels."""
        plain = re.sub(r"^# \d+ .*\n", "", preprocessed, flags=re.MULTILINE)
        kernels = {match["name"]: _describe(match) for match in _KERNEL.finditer(plain)}
        name = hashlib.sha256(" ".join(plain.split()).encode()).hexdigest()
        path = f"{self.folder}/{name}.so"
        if not os.path.exists(path):
            text = _to_cxx(preprocessed) + "".join(_driver(*item) for item in kernels.items())
            staged = f"{path}.{os.urandom(8).hex()}"
            self._run([*_FLAGS, "-include", f"{HERE}/shim.h", "-x", "c++", "-", "-o", staged], text)
            os.replace(staged, path)
        return {"path": path, "kernels": kernels}

    def _run(self, arguments, text, cwd=None):
        # g++ finds its assembler on PATH, which a test may have emptied.
        environ = {**os.environ, "PATH": os.path.dirname(self.gxx), "TMPDIR": self.folder}
        done = subprocess.run(
            [self.gxx, *arguments], input=text, cwd=cwd, env=environ, capture_output=True,
            encoding="utf-8", errors="replace",
        )  # fmt: skip
        if done.returncode:
            raise Rejected(done.stderr)
        return done.stdout


def to_metallib(library):
    body = json.dumps(library).encode()
    return (
        struct.pack("<4s12xQ", b"MTLB", HEADER_BYTES + len(body)).ljust(HEADER_BYTES, b"\0") + body
    )


def from_metallib(data):
    """A real loader may crash on a bad header, so one that gets this far fails the test."""
    assert data[:4] == b"MTLB", "a loader was handed something that is not a metallib"
    assert struct.unpack_from("<Q", data, 16)[0] == len(data), "a loader got a truncated metallib"
    try:
        return json.loads(data[HEADER_BYTES:])
    except ValueError:
        raise Rejected("Invalid library file") from None


def _describe(match):
    """Each parameter's source: a buffer index, or the name of a built-in value."""
    sources = []
    for parameter in filter(str.strip, match["parameters"].split(",")):
        found = re.search(r"\[\[\s*(\w+)\s*(?:\(\s*(\d+)\s*\))?", parameter)
        sources.append(found and (int(found[2]) if found[1] == "buffer" else found[1]))
    free = (index for index in range(31) if index not in sources)
    limit = re.search(r"max_total_threads_per_threadgroup\((\d+)\)", match["attributes"] or "")
    return {
        "sources": [next(free) if source is None else source for source in sources],
        "limit": int(limit[1]) if limit else 1024,
    }


def _to_cxx(text):
    def line(code):
        code = _ATTRIBUTE.sub("", code)
        code = re.sub(r"\bthreadgroup(\s+\w+\s+\w+\s*\[)", r"alignas(16) static\1", code)
        code = re.sub(r"\b(kernel|threadgroup|device|thread)\b", "", code)
        return re.sub(r"\b(const\s+)?constant\b", "const", code)

    return "".join(f"{code if code[:1] == '#' else line(code)}\n" for code in text.split("\n"))


def _driver(name, kernel):
    values = "".join(
        f", t.buffers[{source}]" if isinstance(source, int) else f", t.{source}"
        for source in kernel["sources"]
    )
    return f"""
extern "C" void run_{name}(void** buffers, const uint* grid, const uint* block) {{
  shim::dispatch([](shim::Thread& t) {{ shim::call({name}{values}); }}, buffers, grid, block);
}}
extern "C" int size_{name}(int position) {{ return shim::size_of({name}, position); }}
"""
