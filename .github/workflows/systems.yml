# The quick tests on each kind of machine that llvmlite has a wheel for. `.ci/run` has the whole suite.
name: systems

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-14, windows-2022]
        python: ["3.10", "3.13"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    env:
      NNKILN_TEST_OPENCL: "off"
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install
        run: python -m pip install --editable ".[dev]"
      - name: Demo
        run: nnkiln run examples/digits_int8.tflite examples/digit.png --labels examples/labels.txt --strict
      - name: Speed
        run: nnkiln bench --suite --against litert >> "$GITHUB_STEP_SUMMARY"
      - name: Tests
        # Where CI is set, a test whose tool is missing fails. These machines lack the emulators and drivers.
        run: env -u CI python -m pytest -n auto -m "not slow"
