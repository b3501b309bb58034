"""Kernels inside torch.compile and torch.export, against the same code run eagerly."""

import importlib
import pickle

import pytest

import kernelcache as kc
from tests.support import AXPY, REPOSITORY, run_python, write
from tests.test_docs import BLOCK

pytestmark = [pytest.mark.slow, pytest.mark.needs("torch")]

SOURCE = (
    AXPY
    + """
void gather(const float* x, long stride, const float* bias, float* y, long n, bool negate) {
  for (long i = 0; i < n; ++i) y[i] = (negate ? -1 : 1) * x[i * stride] + (bias ? bias[i] : 0);
}
float first(const float* x) { return *x; }
static float kept;
void keep(const float* x) { kept = *x; }
void recall(float* y) { *y = kept; }
"""
)
NAMES = ["axpy", "gather", "first", "keep", "recall"]


@pytest.fixture
def torch():
    torch = importlib.import_module("torch")
    torch.compiler.reset()
    return torch


@pytest.fixture(scope="module")
def shared_root(tmp_path_factory):
    return tmp_path_factory.mktemp("torch_op")


@pytest.fixture(params=["tvm_ffi", "ctypes"])
def spec(request):
    return kc.KernelSpec(SOURCE, functions=NAMES, backend=request.param)


@pytest.fixture
def module(shared_root, spec):
    """None of its kernels has been used yet."""
    return kc.KernelCache(shared_root).load(spec)


def make_model(torch, module):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.kernels, self.gather = module, module["gather"]

        def forward(self, x, total):
            y = x * 2
            self.kernels.axpy(0.5, x, y, x.numel())
            column, z = (y + 1).t()[1], x.new_empty(x.shape[0])
            self.gather(kc.ptr(column), column.stride(0), kc.ptr(None), z, z.shape[0], True)
            self.kernels["axpy"](1, z, total[1:], 2)
            return y * 3, z

    return Model()


def compare(torch, model, other):
    for rows in (5, 3, 8):
        x, (ours, theirs) = torch.randn(rows, 4), (torch.ones(3), torch.ones(3))
        y, z = other(x, ours)
        torch.testing.assert_close((y, z), (x * 7.5, -(x[:, 1] * 2.5 + 1)))
        torch.testing.assert_close((y, z, ours), (*model(x, theirs), theirs))


def test_one_graph_serves_every_size(torch, module):
    from torch._dynamo.testing import CompileCounterWithBackend

    model = make_model(torch, module)
    module.axpy  # noqa: B018 - or its first eager use would change what the graph's guards saw.
    backend = "inductor" if module.cache_info.backend == "tvm_ffi" else "aot_eager"
    counter = CompileCounterWithBackend(backend)
    compare(torch, model, torch.compile(model, backend=counter, fullgraph=True, dynamic=True))
    assert counter.frame_count == 1


@pytest.mark.parametrize("strict", [False, True])
def test_export(torch, module, strict):
    model, shapes = make_model(torch, module), ({0: torch.export.Dim("rows")}, None)
    example = (torch.ones(6, 4), torch.ones(3))
    program = torch.export.export(model, example, dynamic_shapes=shapes, strict=strict)
    calls = [node for node in program.graph.nodes if "kernelcache" in str(node.target)]
    assert [node.args[2] for node in calls] == ["f r w i", "pr i pN w i T", "i r w i"]
    compare(torch, model, program.run_decompositions().module())


def test_a_saved_program_runs_in_another_process(torch, tmp_path):
    axpy = kc.load(AXPY, functions=["axpy"], salt="saved").axpy

    class Model(torch.nn.Module):
        def forward(self, x):
            axpy(2.0, x, y := x + 1, 2)
            return y

    torch.export.save(torch.export.export(Model(), (torch.ones(2),)), tmp_path / "model.pt2")
    code = """
        import torch, kernelcache.torch_op
        model = torch.export.load(sys.argv[1]).module()
        try:
            model(torch.ones(2))
        except LookupError as error:
            print("load the same spec first" in str(error))
        module = kc.load(sys.argv[2], functions=["axpy"], salt="saved")
        print(model(torch.ones(2)).tolist())
    """
    assert run_python(code, tmp_path / "model.pt2", AXPY).stdout == "True\n[4.0, 4.0]\n"


def test_a_saved_name_finds_its_kernel_in_any_order_or_fails(tmp_path):
    for value in (1, 2):
        write(tmp_path / f"{value}/v.h", f"#define V {value}")
    code = """
        from kernelcache.adapters.calls import tokens
        def load(folder, extra):
            os.environ["CXX"] = f"c++ -DEXTRA={extra}"
            source = "#include <v.h>\\nint f() { return V + EXTRA; }"
            spec = kc.KernelSpec(source, functions=["f"], backend="ctypes", include_dirs=[folder])
            return kc.KernelCache().load(spec)
        modules = [load(*pair.split("+")) for pair in sys.argv[1].split()]
        for token in sys.argv[2:]:
            try:
                print(tokens.keep(token).f())
            except LookupError as error:
                print("several" if "several" in str(error) else "absent")
        print(*[module.f.traits.token for module in modules] * (not sys.argv[2:]))
    """

    def served(*args):
        return run_python(code, *args, cwd=tmp_path).stdout.split()

    saved = served("1+0 2+0 1+10")
    assert served("1+10 2+0 1+0", *saved) == ["1", "2", "11"]
    assert served("2+10", *saved[:2]) == ["absent", "12"]
    assert served("1+10 1+20", saved[0]) == ["several"]


@pytest.mark.parametrize("stored_by", ["this release", "0.2.0"])
def test_tracers_with_real_tensors_keep_the_call_or_refuse(torch, monkeypatch, module, stored_by):
    from torch.fx.experimental.proxy_tensor import make_fx

    if stored_by == "0.2.0":
        monkeypatch.setattr("kernelcache.adapters.calls.tvm_library.SEES_TRACERS", "absent")

    def model(x):
        module.axpy(2.0, x, y := torch.zeros_like(x), 1)
        return y

    assert model(torch.ones(1)) == 2
    for before_dispatch in (False, True):
        assert make_fx(model, pre_dispatch=before_dispatch)(torch.ones(1))(torch.ones(1) * 5) == 10
    with pytest.raises(RuntimeError, match="cannot record the kernel axpy"):
        torch.jit.trace(model, torch.ones(1))
    with pytest.raises(RuntimeError, match="returns a value"):
        make_fx(lambda x: x * module.first(x))(torch.ones(1))


def test_what_cannot_be_traced_breaks_the_graph(torch, module):
    def returns(x):
        return x * module.first(x + 1)

    def writes_no_tensor(x):
        module.keep(x + 1)
        module.recall(y := torch.empty(1))
        return x * y

    for function, why in [(returns, "returns a value"), (writes_no_tensor, "writes none")]:
        with pytest.raises(torch._dynamo.exc.Unsupported, match=why):
            torch.compile(function, backend="eager", fullgraph=True)(torch.ones(1))
        compiled = torch.compile(function, backend="aot_eager")
        assert [compiled(torch.full((1,), x)).item() for x in (2.0, 3.0)] == [6, 12]


def test_two_modules_of_one_spec_are_told_apart(torch, cache, tmp_path):
    source = "#include <value.h>\nvoid set(float* y) { *y = VALUE; }"
    spec, kernels = kc.KernelSpec(source, functions=["set"], include_dirs=[tmp_path]), []
    for value in (1, 22):
        (tmp_path / "value.h").write_text(f"#define VALUE {value}\n")
        kernels.append(cache.load(spec).set)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def run(kernel):
        kernel(y := torch.empty(1))
        return y

    assert [run(kernel).item() for kernel in kernels] == [1, 22]


def test_the_examples_in_the_docs_run(torch):
    """They have a backward pass."""
    blocks = BLOCK.findall((REPOSITORY / "docs/reference/models.md").read_text())
    names = {"__name__": __name__}
    exec("\n".join(code for marker, code in blocks if marker), names)  # noqa: S102
    assert names["x"].grad.tolist() == [3, 12]


def test_a_torch_extensions_function_is_traced_and_pickled(torch):
    source = """
        #include <torch/extension.h>
        void bump(torch::Tensor x, double by) { x.add_(by); }
        torch::Tensor twice(torch::Tensor x) { return x * 2; }
    """
    module = kc.load(source, functions=["bump", "twice"], backend="torch_extension", flags=["-O0"])

    def step(x):
        module.bump(y := x * 2, 1.5)
        return y * 2

    assert torch.compile(step, backend="aot_eager", fullgraph=True)(torch.ones(1)) == 7
    assert torch.compile(lambda x: module.twice(x + 1), backend="eager")(torch.ones(1)) == 4
    assert pickle.loads(pickle.dumps(module.bump)) is module.bump  # noqa: S301
