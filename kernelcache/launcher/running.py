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
class Unit:
    """What went into one source's compile."""

    search: reports.SearchList | None
    read: Sequence[str]
    """The headers, as the compiler reported them."""
    texts: list[str]
    """The preprocessed text of each pass, without the lines that name headers."""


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
    units: list[Unit]
    """One for each source."""
    linked: Sequence[str] = ()
    """The files that the linker read, but for the objects of the sources."""
    device_code: list[Path] = field(default_factory=list)
    """Each cubin and PTX, which an object holds compressed."""

    @property
    def texts(self) -> list[str]:
        return [text for unit in self.units for text in unit.texts]


def run_compiler(command: Command, folder: Path) -> Compiled:
    """Changes none of the user's files, and prints nothing. Raises NotUnderstood and OSError."""
    (private := folder / "kc.private").mkdir()
    output, depfile = private / f"output{command.suffix}", private / "depfile"
    output.touch()
    run = _run_nvcc if command.is_nvcc else _run_and_link if command.links else _run_host_compiler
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
    search, text = _preprocess([*start, *_depfile_words(command, depfile)], output)
    report = output.with_name("report")
    finished = _run([*start, *_report_words(report), "-c", "-o", str(output)], os.environ)
    return Compiled(*finished, output, depfile, [_unit(search, text, report)])


def _run_and_link(command: Command, output: Path, depfile: Path) -> Compiled:
    """The preprocessor's own runs list the headers, since a command has one depfile for all."""
    report, units = output.with_name("report"), []
    for _, source in command.sources:
        words = [command.compiler, *command.for_preprocessor, source, *_report_words(report)]
        units.append(_unit(*_preprocess(words, output), report))
    (objects := output.parent.with_name("objects")).mkdir()
    words = [command.compiler, *command.without_outputs, "-o", str(output)]
    finished = _run([*words, *_link_words(report)], {**os.environ, "TMPDIR": str(objects)})
    return Compiled(*finished, output, depfile, units, _linked(report, objects, finished[2]))


def _link_words(report: Path) -> list[str]:
    return ["-Xlinker", f"--dependency-file={report}"]


def _linked(report: Path, objects: Path, stderr: str) -> list[str]:
    """The files in the linker's report, but for those in the compiler's folder of `objects`."""
    if "--dependency-file" in stderr:
        raise NotUnderstood("its linker does not report which files it read")
    if str(objects) in stderr:
        raise NotUnderstood("the linker's messages name a temporary object")
    # After the rule, each file has a line of its own. GNU ld escapes nothing there.
    listed = re.findall(r"(?m)^(?! )(.+):$", read_text(report)) if report.exists() else []
    report.unlink(missing_ok=True)
    return [path for path in dict.fromkeys(listed) if not path.startswith(str(objects))]


def _preprocess(words: Sequence[str], output: Path) -> tuple[reports.SearchList | None, str]:
    file = output.with_name("text.i")
    plain = {**os.environ, "LC_ALL": "C", "CCACHE_DISABLE": "1"}
    words = [*words, "-E", "-w", "-Wp,-v", "-o", str(file)]
    status, _, log = _run(words, plain, subprocess.DEVNULL)
    if status:
        raise NotUnderstood("its preprocessor fails")
    text = read_text(file)
    file.unlink()
    return reports.search_list(log), text


def _report_words(report: Path) -> list[str]:
    return ["-MD", "-MF", str(report), "-MT", "output"]


def _unit(search: reports.SearchList | None, text: str, report: Path) -> Unit:
    """It has no text unless the report lists each header that the text came from."""
    read = reports.parse_depfile(read_text(report)) if report.exists() else []
    report.unlink(missing_ok=True)
    respelled = {*reports.entered_files(text)} - {*read}
    real = {*map(os.path.realpath, read if respelled else ())}
    agrees = real.issuperset(map(os.path.realpath, respelled))
    return Unit(search, read, [_LINE_MARKER.sub("", text)] if agrees else [])


def _run_nvcc(command: Command, output: Path, depfile: Path) -> Compiled:
    """Each pass, the host's and every device's, leaves its preprocessed text in a folder."""
    (kept := output.parent.with_name("kept")).mkdir()
    words = [
        *(command.compiler, *command.without_outputs, *command.products, "-o", str(output)),
        *_depfile_words(command, depfile),
        *deepgemm.short_file_names(command),
        *("--keep", "--keep-dir", str(kept), "-Xcompiler=-Xpreprocessor,-v"),
        *_link_words(report := output.with_name("report")) * command.links,
    ]
    # The host compiler's list of folders has to be in English.
    status, stdout, log = _run(words, {**os.environ, "LANGUAGE": "C", "CCACHE_NODIRECT": "1"})
    stderr, search = reports.without_search_list(log), reports.search_list(log)
    texts = list(map(read_text, sorted(kept.glob("*.ii"))))
    read = list(dict.fromkeys(name for text in texts for name in reports.entered_files(text)))
    unit = Unit(search, read, [_LINE_MARKER.sub("", text) for text in texts])
    compiled = Compiled(status, stdout, stderr, output, depfile, [unit])
    compiled.linked = _linked(report, kept, stderr) if command.links else ()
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
