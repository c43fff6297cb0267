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
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", sessions: "matrix-3.11 oldest sanitizers packaging" }
          - { python: "3.12", sessions: "matrix-3.12" }
          - { python: "3.13", sessions: "matrix-3.13 cpython_suite" }
          - { python: "3.14", sessions: "matrix-3.14 lint api types docs anyio_suite libraries apps" }
          - { python: "3.14t", sessions: "matrix-3.14t soak-3.14t" }
          - { python: "3.15", sessions: "matrix-3.15 soak-3.15" }
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # The api session compares with the last release.
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: sudo apt-get update
      - run: sudo apt-get install -y haproxy mosquitto-clients postgresql redis-server redis-tools
      - run: python -m pip install "nox[uv]"
      - run: nox --default-venv-backend uv --sessions ${{ matrix.sessions }}

  wheels:
    strategy:
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - run: pipx run cibuildwheel --output-dir wheelhouse
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: wheelhouse/*.whl
