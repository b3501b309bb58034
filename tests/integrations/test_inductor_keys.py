"""What torch's keys leave out. No graph here needs C++, so one start shows many kinds of edit."""

import pytest

from tests.integrations.programs import Site, program

pytestmark = [pytest.mark.slow, pytest.mark.needs("torch", "triton")]

CODE = """
import torch, triton
from torch._dynamo.utils import counters
from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor import decomposition, lowering, pattern_matcher as matcher
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.fx_passes import post_grad
from torch.utils.checkpoint import checkpoint
from kernelcache.integrations.frameworks.inductor import keys

aten, demo = torch.ops.aten, torch.ops.demo
FACTOR = EDITED
library = torch.library.Library("demo", "FRAGMENT")

@torch.library.custom_op("demo::times", mutates_args=())
def times(x: torch.Tensor, by: float) -> torch.Tensor:
    return x * by + UNRELATED * 0  # Its kernel is not in the graph.

times.register_fake(lambda x, by: torch.empty_like(x))
times.register_autograd(lambda context, x: (x, None))

def define(name, key="CompositeExplicitAutograd", kernel=torch.clone):
    library.define(f"{name}(Tensor x) -> Tensor")
    library.impl(name, kernel, key)
    if key:
        torch.library.register_fake(f"demo::{name}", lambda x: torch.empty_like(x), lib=library)
    return getattr(demo, name).default

def scale(x):
    return times(x, FACTOR)

def value(model, x=None, **options):
    torch._dynamo.reset()
    return torch.compile(model, options=options)(torch.ones(1, 1) if x is None else x).item()

def gradient(model):
    torch._dynamo.reset()
    torch.compile(model)(x := torch.ones(1, 1, requires_grad=True)).backward(torch.ones(1, 1))
    return x.grad.item()

@torch.library.custom_op("demo::damp", mutates_args=())
def damp(x: torch.Tensor) -> torch.Tensor:
    return x.clone()

damp.register_fake(lambda x: torch.empty_like(x))
damp.register_autograd(
    lambda context, x: times(x, context.by),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "by", FACTOR),
)
found = {"setup_context": gradient(lambda x: checkpoint(damp, x, use_reentrant=False))}

decomposition.register_decomposition([define("inner")])(scale)
decomposition.fast_random_decomps.cache_clear()
torch.library.register_autograd(define("outer"), lambda context, x: demo.inner(x), lib=library)
found["decomposition in the backward graph"] = gradient(lambda x: demo.outer(x))

define("composite", "", scale)
found["composite"] = value(lambda x: demo.composite(x))

@lowering.register_lowering(define("lowered"))
def lower(x):
    return lowering.fallback_handler(demo.times.default)(x, FACTOR)

found["lowering"] = value(lambda x: demo.lowered(x))

define("mapped")
torch.library.register_vmap("demo::mapped", lambda info, dims, x: (scale(x), 0), lib=library)
batched = torch.vmap(demo.mapped)
found["vmap"] = value(lambda x: batched(x))

@torch.compiler.allow_in_graph
def allowed(x):
    return scale(x)

found["allow_in_graph"] = value(lambda x: checkpoint(lambda y: allowed(y), x, use_reentrant=False))

class Boxed(torch.Tensor):
    def __new__(cls, x):
        return torch.Tensor._make_wrapper_subclass(cls, x.shape)
    def __init__(self, x):
        self.x = x
    def __tensor_flatten__(self):
        return ["x"], None
    def __tensor_unflatten__(inner, *rest):
        return Boxed(inner["x"])
    def __repr__(self):
        return "Boxed"
    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        if function is aten.neg.default:
            return scale(args[0].x)
        return Boxed(function(args[0].x, *args[1:], **kwargs or {}))

found["subclass"] = value(lambda x: -x, Boxed(torch.ones(1, 1)))

class Pass(CustomGraphPass):
    def __init__(self, by):
        self.by, self.calls = by, 0
    def __call__(self, graph):
        self.calls += 1
        for node in graph.find_nodes(op="call_function", target=demo.times.default):
            node.update_arg(1, self.by)
    def uuid(self):
        return "constant"

edit = Pass(FACTOR)
found["pass"] = value(lambda x: times(x, 1.0), post_grad_custom_post_pass=edit)
found["pass again"] = value(lambda x: times(x, 3.0), post_grad_custom_post_pass=edit)

pattern = matcher.CallFunction(demo.times.default, matcher.Arg(), 7.0)
matcher.register_graph_pattern(pattern, pass_dict=post_grad.pass_patterns[1])(
    lambda match, x: match.output_node().update_arg(1, FACTOR)
)
found["pattern"] = value(lambda x: times(x, 7.0))
post_grad.pass_patterns[1].patterns.pop(("call_function", demo.times.default))

with torch.library._scoped_library("aten", "IMPL") as overrides:
    overrides.impl("cosh", scale, "AutogradCPU")
    found["override"] = value(lambda x: x.cosh())

decomposition.fast_random_decomps()[aten.sinh.default] = scale
found["own decomposition"] = value(lambda x: x.sinh())
decomposition.fast_random_decomps.cache_clear()

torch.Tensor.cosh = scale
found["method"] = value(lambda x: x.cosh())

def missed(model):
    before = counters["inductor"]["fxgraph_cache_miss"]
    torch._dynamo.reset()
    torch.compile(model)(torch.ones(64, 64))
    return counters["inductor"]["fxgraph_cache_miss"] - before

plain = missed(lambda x: x @ x)
keys.KEYS_THREADS, torch.get_num_threads = False, lambda: int(FACTOR)
torch._inductor.codecache.parallel_num_threads = lambda: 1  # As up to torch 2.12.
threads = missed(lambda x: x @ x @ x)

rows = (row for row in [FACTOR] * 99)

@lowering.register_lowering(define("unkeyable"))
def lower(x):
    return lowering.fallback_handler(demo.times.default)(x, next(rows))

if "all" in sys.argv:
    found["unkeyable"] = value(lambda x: demo.unkeyable(x))

# Dynamo traces a Triton kernel's launch only on a GPU.
LIMIT = triton.language.constexpr(FACTOR)

@triton.jit
def fill(out):
    triton.language.store(out, LIMIT)

launch = {"kernel_idx": triton_kernel_wrap.kernel_side_table.add_kernel(fill)}
graph = torch.fx.Graph()
graph.call_function(triton_kernel_wrap.triton_kernel_wrapper_mutation, (), launch)
os.environ.update(TRITON_DEFAULT_FP_FUSION="0", PTXAS_OPTIONS="-O1")
parts, off_the_cpu = (
    keys.Keys().parts(torch.fx.GraphModule({}, graph), [torch.ones(1, device=device)], None, {})
    for device in ("cpu", "meta")
)
assert off_the_cpu.keys() - parts.keys() == {"TRITON_DEFAULT_FP_FUSION", "PTXAS_OPTIONS"}
report(found=found, plain=plain, threads=threads, kernel=parts["Triton kernel fill"])
"""


def test_an_edit_misses_only_the_graphs_that_depend_on_it(tmp_path):
    def script(factor, unrelated):
        code = CODE.replace("EDITED", str(factor)).replace("UNRELATED", str(unrelated))
        return program(tmp_path, "\n" * unrelated + code)

    site = Site(tmp_path / "site", TORCHINDUCTOR_VEC_ISA_OK=0)
    named = {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "named"}
    first = site.run(script(2.0, 1), "all", **named)
    assert set(first["found"].values()) == {2} and first["plain"] == first["threads"] == 1

    again = site.run_moved(tmp_path / "moved", script(2.0, 2))
    assert set(again["found"].values()) == {2} and again["plain"] == again["threads"] == 0

    edited = site.run(script(5.0, 1), "all", KERNELCACHE_ON_MISS="warn", **named)
    assert edited.pop("kernel") != first["kernel"] == again["kernel"]
    assert edited == {"found": dict.fromkeys(first["found"], 5), "plain": 0, "threads": 1}
    for cause in (
        "operator demo::lowered changed",
        "operator demo::damp changed",
        "pass post_grad_custom_post_pass changed",
        "patterns in post_grad changed",
        "threads: 2 became 5",
        "cannot be stored: operator demo::unkeyable",
    ):
        assert cause in site.log
