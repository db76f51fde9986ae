name: Test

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
  test:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - {name: Lint and unit tests, targets: lint unit}
          - {name: End to end on kind, targets: e2e}
    env:
      CLUSTER: kind
      KIND_NODE_IMAGE: kindest/node:v1.34.0
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: helm/kind-action@v1
        if: matrix.targets == 'e2e'
        with:
          version: v0.30.0
          install_only: true
      - name: Make room for seven nodes
        if: matrix.targets == 'e2e'
        run: |
          sudo rm -rf /opt/ghc /usr/local/.ghcup /usr/local/lib/android /usr/share/dotnet /usr/share/swift
          sudo sysctl fs.inotify.max_user_instances=1024 fs.inotify.max_user_watches=524288
      - name: Install
        # PyPI's torch brings several gigabytes of CUDA libraries.
        run: make .venv/.dev
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      - run: make ${{ matrix.targets }}
      - uses: actions/upload-artifact@v4
        if: failure() && matrix.targets == 'e2e'
        with:
          name: cluster-logs
          path: .e2e-logs/
          include-hidden-files: true
