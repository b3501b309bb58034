name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # The tests run the code of earlier releases.
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Make room for the CUDA builds of torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run

  arm:
    strategy:
      fail-fast: false
      matrix:
        # GCC 12 and 13 differ in their 16-bit floats.
        compiler: [g++-12, g++-13]
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 45
    env:
      CXX: ${{ matrix.compiler }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: sudo apt-get update -qq && sudo apt-get install -y -qq "$CXX"
      - run: scripts/test

  macos:
    strategy:
      fail-fast: false
      matrix:
        # Xcode 16 comes with the Metal compiler; Xcode 26 downloads it.
        os: [macos-15, macos-26]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - name: Install the Metal toolchain if it is missing
        run: xcrun -sdk macosx metal --version || xcodebuild -downloadComponent MetalToolchain
      - run: scripts/test
      - name: Run the Metal tests that need no torch
        if: ${{ !cancelled() }}
        env:
          # A missing toolchain or package fails. Only missing hardware skips.
          KC_TESTS_REQUIRE_ALL: "1"
        run: |
          python -m pip --python .venv/bin/python install --editable '.[metal]' 'mlx>=0.32'
          .venv/bin/python -m pytest tests/adapters/metal -m 'metal and not slow and not tilelang'
          .venv/bin/kernelcache doctor --self-test
      - name: Run the tests with torch, which skip where the runner has no working MPS
        if: ${{ !cancelled() }}
        env:
          KC_TESTS_REQUIRE_ALL: "1"
        run: |
          python -m pip --python .venv/bin/python install --editable '.[torch,metal]'
          .venv/bin/python -m pytest tests/adapters/metal -m 'metal and slow and not tilelang'
          .venv/bin/python -m pytest tests/adapters/shared_library/test_objective_c.py
