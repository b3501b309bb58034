"""Running the compiler so that it writes to a private folder, and reports what it read.

Nothing but the compiler can write there, so what is stored is what it made. If it leaves a file
that is not expected, or the folder's name shows in a result, the command is passed on as it is.
"""

import os
import re
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernelcache.adapters.toolchain import reports
from kernelcache.launcher import deepgemm
from kernelcache.launcher.command import Command, NotUnderstood

_LINE_MARKER = re.compile(r"^# \d+ .*", re.MULTILINE)


@dataclass
class Compiled:
    """What one run of the compiler did."""

    status: int
    stdout: str
    stderr: str
    output: Path
    """Absent if the compiler removed it, and empty if it did not touch it."""
    depfile: Path
    """The one that the command asks for."""
    search: reports.SearchList | None = None
    read: Sequence[str] = ()
    """The headers, as the compile itself reported them."""
    texts: list[str] = field(default_factory=list)
    """The preprocessed text of each pass, without the lines that name headers."""
    device_code: list[Path] = field(default_factory=list)
    """Each cubin and PTX, which an object holds compressed."""


def run_compiler(command: Command, folder: Path) -> Compiled:
    """Changes none of the user's files, and prints nothing. Raises NotUnderstood and OSError."""
    (private := folder / "kc.private").mkdir()
    output, depfile = private / f"output{command.suffix}", private / "depfile"
    output.touch()
    run = _run_nvcc if command.is_nvcc else _run_host_compiler
    compiled = run(command, output, depfile)
    if others := {*private.iterdir()} - {output, depfile}:
        raise NotUnderstood(f"it also writes a {min(others).suffix} file")
    made = output.read_bytes() if output.exists() else b""
    if not compiled.status and not (made and depfile.exists() == bool(command.depfile)):
        raise NotUnderstood("it does not write the files that the command names")
    if os.fsencode(private) in made + os.fsencode(compiled.stdout + compiled.stderr):
        raise NotUnderstood("its results hold the name of the output")
    return compiled


def read_text(path: str | Path) -> str:
    return Path(path).read_bytes().decode("utf-8", "surrogateescape")


def _run_host_compiler(command: Command, output: Path, depfile: Path) -> Compiled:
    """The preprocessor first runs alone, since a compile does not show its text or search path.

    That run also writes the command's depfile, which may leave out the system's headers. The
    compile lists them all, and has to agree with the first run.
    """
    start = [command.compiler, *command.without_outputs]
    text, report = output.with_name("text.i"), output.with_name("report")
    words = [*start, *_depfile_words(command, depfile), "-E", "-w", "-Wp,-v", "-o", str(text)]
    plain = {**os.environ, "LC_ALL": "C", "CCACHE_DISABLE": "1"}
    status, _, log = _run(words, plain, subprocess.DEVNULL)
    if status:
        raise NotUnderstood("its preprocessor fails")
    preprocessed = read_text(text)
    text.unlink()

    words = [*start, "-MD", "-MF", str(report), "-MT", "output", "-c", "-o", str(output)]
    compiled = Compiled(*_run(words, os.environ), output, depfile, reports.search_list(log))
    if report.exists():
        compiled.read = reports.parse_depfile(read_text(report))
        report.unlink()
    respelled = {*reports.entered_files(preprocessed)} - {*compiled.read}
    real = {*map(os.path.realpath, compiled.read if respelled else ())}
    if real.issuperset(map(os.path.realpath, respelled)):
        compiled.texts = [_LINE_MARKER.sub("", preprocessed)]
    return compiled


def _run_nvcc(command: Command, output: Path, depfile: Path) -> Compiled:
    """Each pass, the host's and every device's, leaves its preprocessed text in a folder."""
    (kept := output.parent.with_name("kept")).mkdir()
    words = [
        *(command.compiler, *command.without_outputs, *command.products, "-o", str(output)),
        *_depfile_words(command, depfile),
        *deepgemm.short_file_names(command),
        *("--keep", "--keep-dir", str(kept), "-Xcompiler=-Xpreprocessor,-v"),
    ]
    # The host compiler's list of folders has to be in English.
    status, stdout, log = _run(words, {**os.environ, "LANGUAGE": "C", "CCACHE_NODIRECT": "1"})
    stderr, search = reports.without_search_list(log), reports.search_list(log)
    compiled = Compiled(status, stdout, stderr, output, depfile, search)
    texts = list(map(read_text, sorted(kept.glob("*.ii"))))
    compiled.read = list(dict.fromkeys(n for text in texts for n in reports.entered_files(text)))
    compiled.texts = [_LINE_MARKER.sub("", text) for text in texts]
    compiled.device_code = [path for path in kept.iterdir() if path.suffix in (".ptx", ".cubin")]
    return compiled


def _depfile_words(command: Command, depfile: Path) -> list[str]:
    if not command.depfile:
        return []
    targets = (w for name, quote in command.targets for w in ("-MQ" if quote else "-MT", name))
    return [*command.depfile_options, "-MF", str(depfile), *targets]


def _run(
    words: Sequence[str], environ: Mapping[str, str], stdin: int | None = None
) -> tuple[int, str, str]:
    """The compiler stays in our process group, and keeps our files, such as make's job server."""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        words, env=environ, stdin=stdin, stdout=pipe, stderr=pipe, close_fds=False
    ) as process:

        def end(number: int, frame: object) -> None:
            process.send_signal(number)
            raise SystemExit(128 + number)

        before = signal.signal(signal.SIGTERM, end)
        try:
            stdout, stderr = process.communicate()
        finally:
            signal.signal(signal.SIGTERM, before)
    return process.returncode, os.fsdecode(stdout), os.fsdecode(stderr)
