name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  nox:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", sessions: "matrix-3.11 oldest sanitizers packaging" }
          - { python: "3.12", sessions: "matrix-3.12" }
          - { python: "3.13", sessions: "matrix-3.13 cpython_suite" }
          - { python: "3.14", sessions: "matrix-3.14 lint api types docs anyio_suite libraries apps" }
          # websockets' tests come from a Debian mirror, which this runner lacks.
          - { python: "3.14", sessions: "library_suites -- aiohttp aiosmtpd" }
          - { python: "3.14t", sessions: "matrix-3.14t apps_free_threaded soak-3.14t" }
          - { python: "3.15", sessions: "matrix-3.15 soak-3.15" }
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0 # The api session compares with the releases.
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - run: sudo apt-get update
      - run: sudo apt-get install -y haproxy mosquitto-clients postgresql redis-server redis-tools
      - run: python -m pip install "nox[uv]"
      - run: nox --default-venv-backend uv --sessions ${{ matrix.sessions }}

  macos:
    # macOS is not supported yet, so its failure stops nothing.
    continue-on-error: true
    runs-on: macos-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.14"
      - run: python -m pip install "nox[uv]"
      - run: >-
          nox --default-venv-backend uv --sessions tests --
          --selector=portable -m "not native and not needs" -k "not epoll"

  sdist:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v7
        with:
          name: sdist
          path: dist/*.tar.gz

  # For glibc and musl, on x86-64 and Arm.
  wheels:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v7
      - run: pipx run cibuildwheel --output-dir wheelhouse
      - uses: actions/upload-artifact@v7
        with:
          name: wheels-${{ matrix.os }}
          path: wheelhouse/*.whl
