"""`vllm serve` on a GPU, from the start of its process to its first token.

The model has the shape of Llama 3.2 1B, and random weights. A fresh pod has another home folder,
and downloads its tag from a signed folder remote while the clock runs.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from benchmarks.harness import Row, Unavailable
from kernelcache.adapters import platforms

ROUNDS = 2
_KERNELCACHE = [sys.executable, "-m", "kernelcache"]
_MOVE_A_CACHE = (
    *("KERNELCACHE_", "XDG_", "TRITON_", "TORCH", "CUDA_CACHE", "VLLM_"),
    "PYTHONDONTWRITEBYTECODE",
)
_SHAPE = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 4096,
}
# It needs no network, no tokenizer, and no kernel library beside vLLM's own.
_OPTIONS = ("--load-format=dummy", "--skip-tokenizer-init", "--attention-backend=TRITON_ATTN")
# With these, two servers fit on one GPU, and neither's memory depends on the other.
_OPTIONS += ("--gpu-memory-utilization=0.3", "--kv-cache-memory-bytes=20000000000")
_OFFLINE = {
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_PATIENCE_SECONDS = 240


class Machine:
    """A home folder, which holds the model and every cache."""

    def __init__(self, home: Path, **variables: object) -> None:
        self.home = home
        for name in ("model", "tmp"):
            (home / name).mkdir(parents=True)
        (home / "model/config.json").write_text(json.dumps(_SHAPE))
        self.variables = {n: v for n, v in os.environ.items() if not n.startswith(_MOVE_A_CACHE)}
        given = _OFFLINE | {"HOME": home, "TMPDIR": home / "tmp"} | variables
        self.variables |= {name: str(value) for name, value in given.items()}

    def kernelcache(self, *words: object) -> None:
        subprocess.run([*_KERNELCACHE, *map(str, words)], env=self.variables, check=True)

    def serve(self, *run: str) -> tuple[float, list[int]]:
        """The seconds to the first token, and a longer answer. `run` has kernelcache's options."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command = [*_KERNELCACHE, "run", *run, "--"] if run else []
        command += [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve"]
        command += [str(self.home / "model"), *_OPTIONS, "--host=127.0.0.1", f"--port={port}"]
        with open(log := self.home / "server.log", "a") as output:
            started = time.perf_counter()
            server = subprocess.Popen(
                command,
                env=self.variables,
                cwd=self.home,
                stdout=output,
                stderr=output,
                process_group=0,
            )
        result = None
        try:
            while not result and server.poll() is None:
                if time.perf_counter() > started + _PATIENCE_SECONDS:
                    break
                try:
                    _complete(port, 1)
                    result = time.perf_counter() - started, _complete(port, 16)
                except ConnectionError:
                    time.sleep(0.05)
            server.terminate()
            status = server.wait(30)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
        if not result or status == 1:
            raise RuntimeError(f"{command} exited with {status}:\n{log.read_text()[-4000:]}")
        print(f"{self.home.name}: {result[0]:.1f} s", file=sys.stderr)
        return result


def _complete(port: int, tokens: int) -> list[int]:
    request = {"prompt": [*range(1, 33)], "max_tokens": tokens, "temperature": 0}
    request |= {"ignore_eos": True, "return_token_ids": True}
    with closing(HTTPConnection("127.0.0.1", port, timeout=_PATIENCE_SECONDS)) as server:
        headers = {"Content-Type": "application/json"}
        server.request("POST", "/v1/completions", json.dumps(request), headers)
        return json.load(server.getresponse())["choices"][0]["token_ids"]


def publish(folder: Path) -> None:
    """What CI does."""
    (folder / "remote").mkdir()
    ci = Machine(folder / "ci", KERNELCACHE_REMOTE=folder / "remote")
    ci.kernelcache("keygen", folder / "ci.key")
    ci.variables["KERNELCACHE_SIGNING_KEY"] = str(folder / "ci.key")
    ci.serve("--tag", "model")
    ci.kernelcache("push", "--tag", "model")
    ci.home.rename(folder / "gone")


def pod(folder: Path, name: str) -> Machine:
    trusted = folder / "ci.key.pub"
    return Machine(
        folder / name, KERNELCACHE_REMOTE=folder / "remote", KERNELCACHE_TRUSTED_KEYS=trusted
    )


def run(folder: Path) -> Iterator[Row]:
    if platforms.find("cuda").devices()[0].startswith("cuda: none"):
        raise Unavailable("there is no NVIDIA GPU")
    if find_spec("vllm") is None:
        raise Unavailable("vllm is not installed")
    own = Machine(folder / "own")

    def prepare() -> tuple[float, list[int]]:
        publish(folder)
        return pod(folder, "strict").serve("--tag", "model", "--strict")

    with ThreadPoolExecutor(1) as pool:
        preparing = pool.submit(prepare)
        cold, answer = own.serve()
        own.serve()  # Its second start compiles Triton's kernels again, in another folder.
        checked = preparing.result()
    warm, fresh = [], []
    for number in range(ROUNDS):
        warm.append(own.serve())
        fresh.append(pod(folder, f"pod{number}").serve("--tag", "model"))
    if any(tokens != answer for _, tokens in [*warm, *fresh, checked]):
        raise RuntimeError(f"the answers differ from {answer}: {warm} {fresh} {checked}")
    theirs, ours = (median(seconds for seconds, _ in starts) for starts in (warm, fresh))
    yield Row("vllm serve, Llama 1B", ours, "its own warm cache", theirs)
    yield Row("vllm serve, Llama 1B", ours, "a cold start", cold)
