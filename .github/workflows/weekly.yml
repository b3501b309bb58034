name: Newest releases

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  newest:
    name: ${{ matrix.name }}
    strategy:
      fail-fast: false
      matrix:
        # One environment each, so that no framework's pins hold another back.
        include:
          - name: torch
            with: --with torch --with obstore
            tests: tests/compat/test_torch.py tests/integrations/test_inductor.py
          - name: Triton
            with: --with triton
            tests: tests/integrations/test_triton.py -k "not inductor"
          - name: TileLang
            with: --with tilelang
            tests: tests/integrations/test_tilelang.py
          - name: tvm-ffi
            with: --with apache-tvm-ffi
            tests: tests/compat/test_tvm_ffi.py
          - name: FlashInfer
            with: --with flashinfer-python
            tests: tests/integrations/test_flashinfer.py tests/integrations/test_flashinfer_tuning.py
          - name: Warp
            with: --with warp-lang
            tests: tests/integrations/test_warp.py
          - name: CuPy
            with: --with cupy-cuda13x --with 'cuda-toolkit[nvrtc,cudart,cccl]==13.*'
            tests: tests/integrations/test_cupy.py
          - name: Numba
            with: --with numba
            tests: tests/integrations/test_numba.py
          - name: vLLM
            with: --with vllm
            tests: tests/integrations/test_vllm.py
          - name: SGLang
            with: --with sglang
            tests: tests/integrations/test_sglang.py
          - name: JAX
            with: --with jax
            tests: tests/integrations/test_jax.py
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - name: Install nvcc
        run: |
          python -m venv "$RUNNER_TEMP/cuda"
          "$RUNNER_TEMP/cuda/bin/pip" install 'cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*'
          echo "$RUNNER_TEMP"/cuda/lib/*/site-packages/nvidia/cu13/bin >>"$GITHUB_PATH"
      - run: scripts/test ${{ matrix.with }} ${{ matrix.tests }}
        env:
          # A missing package or program fails, so a pass means that the tests ran.
          KC_TESTS_REQUIRE_ALL: "1"
