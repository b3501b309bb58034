"""`run --report`'s seconds by phase, and `run --trace`."""

import json
import random
import sys

import pytest

from kernelcache.cache.counters import BuildTime
from kernelcache.cache.events import PHASES, Event
from kernelcache.run.timeline import Timeline
from tests.support import cli, write


def span(phase, start, end, process=1):
    when = {"seconds": end - start, "ended": end, "process": process, "thread": process}
    return Event("phase", "myjit", "k", kind="note", cause=phase, **when)


def test_the_innermost_span_counts_and_processes_share_the_clock():
    events = [span("tracing", 0, 10), span("tuning", 2, 8), span("compiling", 3, 4)]
    events += [span("imports", 9, 12, 2), span("imports", 11, 12, 3)]
    events += [span("loading", 1, 9, 4), span("waiting", 1, 8.5, 4)]
    spent = {"imports": 2.5, "tracing": 3.25, "tuning": 5, "compiling": 1, "loading": 0.25}
    assert Timeline(events).seconds() == {"fetching": 0, **spent}


@pytest.mark.parametrize("seed", range(20))
def test_any_spans_nest_and_count_no_second_twice(seed):
    chance = random.Random(seed)
    edges = [sorted(chance.sample(range(40), 2)) for _ in range(8)]
    events = [span(chance.choice(PHASES), *each, chance.randrange(2)) for each in edges]
    covered = len({second for start, end in edges for second in range(start, end)})
    clock, timeline = BuildTime(), Timeline(events)
    assert sum(map(clock.add, events)) == pytest.approx(covered)
    assert max(e.seconds for e in events) - 0.01 < sum(timeline.seconds().values()) < covered + 0.01
    rows = json.loads(timeline.as_trace())["traceEvents"]
    drawn = [(row["pid"], row["ts"], row["ts"] + row["dur"]) for row in rows]
    assert not any(p == q and a < c < b < d for p, a, b in drawn for q, c, d in drawn)


PROGRAM = """
import os, subprocess, sys, time
import slow
from kernelcache.integrations import FileGroup, phase
with phase("tracing", "myjit", "model"):
    group = FileGroup("myjit", "a", name="add")
    if group.get() is None:
        with phase("tuning", "myjit", "add"):
            time.sleep(0.1)
        time.sleep(0.1)
        group.put({"k": b""})
subprocess.run([sys.executable, "-c", "import slow"])
import warns, broken
"""


def test_a_run_has_seconds_and_a_trace_of_every_process(tmp_path):
    write(tmp_path / "slow.py", "import time; time.sleep(0.1)")
    write(tmp_path / "warns.py", "import warnings; warnings.warn('old', stacklevel=2)")
    write(tmp_path / "broken.py", "def")
    script = write(tmp_path / 'ser"ve.py', PROGRAM)
    words = ["run", "--report", "r.json", "--trace", "t.json", sys.executable, script]
    remote = {"KERNELCACHE_REMOTE": tmp_path / "remote"}
    log = cli(*words, cwd=tmp_path, status=1, **remote).stderr
    assert "ve.py:13: UserWarning: old" in log and "importlib" not in log and "clock" not in log
    report = json.loads((tmp_path / "r.json").read_text())
    seconds = report["seconds"]
    assert report["uncovered"] == [] and tuple(seconds) == PHASES and seconds["fetching"] > 0
    assert seconds["imports"] >= 0.2 and min(seconds["tuning"], seconds["compiling"]) >= 0.099
    rows = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert len({row["pid"] for row in rows if row["name"] == "imports slow"}) == 2
    assert {"tracing model", "compiling add", "miss add"} <= {row["name"] for row in rows}
    assert {row["args"]["name"] for row in rows if row["ph"] == "M"} == {'ser"ve.py', "python"}


def test_missing_bytecode_is_counted_and_its_cure_works(tmp_path):
    write(tmp_path / "my lib/big/__init__.py", "a = 1")
    slowed = "import sys, time; sys.addaudithook(lambda n, _: n == 'compile' and time.sleep(0.5))"
    words = ["run", "--report", "r.json", sys.executable, "-B", "-c", f"{slowed}; import big"]

    def bytecode():
        cli(*words, cwd=tmp_path, PYTHONPATH=tmp_path / "my lib")
        return json.loads((tmp_path / "r.json").read_text())["bytecode"]

    cure = bytecode()["advice"].split("`")[1]
    assert cure == f"python -m compileall -qj0 '{tmp_path}/my lib'"
    cli("run", "sh", "-c", cure.replace("python", sys.executable, 1))
    assert bytecode()["advice"] is None


def test_a_trace_replaces_only_a_trace_of_ours(tmp_path):
    file = tmp_path / "t.json"
    for text in ("print(1)\n", '{"traceEvents": []}', '{"frameworks": {}, "uncovered": []}'):
        write(file, text)
        assert "is not a trace" in cli("run", "--trace", file, "true", status=2).stderr
        assert file.read_text() == text
    file.unlink()
    assert "its own" in cli("run", "--trace", file, "--report", file, "true", status=2).stderr
    cli("run", "--trace", file, "true"), cli("run", "--trace", file, "true")
    assert json.loads(file.read_text())["traceEvents"] == []
