"""vLLM's own compiler and registry, on the CPU. The models multiply matrices, so need no C++."""

import json
import sys
from pathlib import Path

import pytest

from tests.integrations.programs import Site
from tests.support import finish, write

pytestmark = [pytest.mark.slow, pytest.mark.engines, pytest.mark.needs("vllm")]

PRELUDE = Path(__file__).with_name("clients").joinpath("vllm.py").read_text().split("\n\n\n@")[0]
SECRET = "hunter2-not-for-the-cache"

HELPERS = """
import json

def answers(models, **options):
    found = {}
    for model in models:
        compiling = CompilationConfig(mode=3, compile_sizes=[], **options)
        config = VllmConfig(compilation_config=compiling)
        with set_current_vllm_config(config), set_forward_context(None, config):
            found[model.__name__] = model()(torch.ones(2, 2), torch.eye(2) * 2)[0, 0].item()
    return found

TIMES = int(os.environ["TIMES"])
torch.set_grad_enabled(False)
"""

MODELS = f"""
from vllm.model_executor.models.registry import ModelRegistry

class Twice(torch.nn.Module):
    def forward(self, x, w):
        return x @ w @ w

class Once(torch.nn.Module):
    def forward(self, x, w):
        return x @ w  # {SECRET}

@support_torch_compile
class Same(torch.nn.Module):
    def forward(self, x: torch.Tensor, w):
        return x @ w  # {SECRET}

@support_torch_compile
class Global(torch.nn.Module):
    def forward(self, x: torch.Tensor, w):
        return x @ w if TIMES == 1 else x @ w @ w

@support_torch_compile
class Variable(torch.nn.Module):
    def forward(self, x: torch.Tensor, w):
        return x @ w @ w if os.environ.get("ONLY_LATER") else x @ w

@support_torch_compile
class Attribute(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.times = TIMES

    def forward(self, x: torch.Tensor, w):
        return x @ w if self.times == 1 else x @ w @ w

@support_torch_compile
class Patched(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Once()
        if TIMES == 2:
            self.layer.forward = Twice().forward

    def forward(self, x: torch.Tensor, w):
        return self.layer(x, w)

@support_torch_compile
class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Parameter(torch.eye(2))
        self.second = self.first if TIMES == 1 else torch.nn.Parameter(torch.eye(2) * 2)

    def forward(self, x: torch.Tensor, w):
        return x @ w @ self.first @ self.second

ModelRegistry.register_model("Mine", "mine:Mine")
found = answers([Same, Global, Variable, Attribute, Patched, Tied])
print(json.dumps(found | dict(noops=ModelRegistry.models["Mine"].inspect_model_cls().has_noops)))
"""

OPERATOR = """
library = torch.library.Library("mine", "DEF")
library.define("step(Tensor x, Tensor w) -> Tensor")
library.impl("step", lambda x, w: x @ w if TIMES == 1 else x @ w @ w, "CompositeImplicitAutograd")

@support_torch_compile
class Stepped(torch.nn.Module):
    def forward(self, x: torch.Tensor, w):
        return torch.ops.mine.step(x, w)

# As torch 2.11 does, which then keys a pass that has just timed itself.
print(json.dumps(answers([Stepped], inductor_compile_config={"pre_grad_pass_timing": "early"})))
"""


def serve(site, **variables):
    """What the program answers, and the names of what vLLM's integration and Inductor built."""
    command = ("run", "--report", "report.json", "--", sys.executable, "program.py")
    done = finish(site.start("-m", "kernelcache", *command, **variables))
    tallies = json.loads((site.folder / "report.json").read_text())["frameworks"]
    built = {name: {each.split()[0] for each in t["compiled"]} for name, t in tallies.items()}
    return json.loads(done.stdout.splitlines()[-1]), built


def test_a_pod_hits_unless_a_value_or_a_file_differs(tmp_path):
    # Without that variable a model is one file, as in the contract test.
    ci = Site(tmp_path / "ci", VLLM_USE_MEGA_AOT_ARTIFACT=0, VLLM_API_KEY=SECRET)

    def deploy(site, noops):
        write(site.folder / "program.py", PRELUDE + HELPERS + MODELS)
        write(site.folder / "mine.py", "from base import Base\nclass Mine(Base): pass\n")
        write(site.folder / "base.py", f"class Base: has_noops = {noops}\n")
        return site

    changing = {"Global", "Variable", "Attribute", "Patched", "Tied"}
    first = dict.fromkeys(changing, 2) | {"Same": 2, "noops": False}
    found, built = serve(deploy(ci, False), TIMES=1)
    assert (found, built["vllm"]) == (first, {*changing, "Same", "inspection"})
    assert not any(SECRET.encode() in p.read_bytes() for p in ci.root.rglob("*") if p.is_file())

    pod = ci.copy_to(tmp_path / "pod")
    found, built = serve(deploy(pod, False), TIMES=2, ONLY_LATER=1, VLLM_API_KEY="another")
    assert (found, built["vllm"]) == (first | dict.fromkeys(changing, 4), changing)

    found, built = serve(deploy(pod, True), TIMES=1)
    assert (found, built["vllm"]) == (first | {"noops": True}, {"inspection"})


def test_a_program_that_extends_the_compiler_is_left_to_inductors_keys(tmp_path):
    site = Site(tmp_path / "site", VLLM_USE_MEGA_AOT_ARTIFACT=0)
    write(site.folder / "program.py", PRELUDE + HELPERS + OPERATOR)
    assert serve(site, TIMES=1)[0] == {"Stepped": 2}
    assert serve(site, TIMES=2)[0] == {"Stepped": 4}
    assert serve(site, TIMES=1) == ({"Stepped": 2}, {"inductor": set()})
