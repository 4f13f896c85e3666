# A tag builds, tests and publishes. A manual run stops before publishing. See docs/releasing.md.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions: {}

concurrency:
  group: release-${{ github.ref }}

jobs:
  wheel:
    name: Build ${{ matrix.leg }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        include:
          - { leg: pypi-cuda12, runner: ubuntu-24.04, cuda: "12.8" }
          - { leg: extra-cuda13, runner: ubuntu-24.04, cuda: "13.0", suffix: "+cu130" }
          - { leg: pypi-aarch64, runner: ubuntu-24.04-arm }
          - { leg: pypi-macos, runner: macos-15 }
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: actions/setup-python@e797f83bcb11b83ae66e0230d6156d7c80228e7c # v6.0.0
        with:
          python-version: "3.13"
      - if: matrix.cuda
        run: scripts/install-nvcc.sh "$CUDA" "$RUNNER_TEMP/cuda"
        env:
          CUDA: ${{ matrix.cuda }}
      - run: |
          python -m pip install 'pip>=25.1'
          python -m pip install --group workflows
          cibuildwheel --output-dir dist
        env:
          # cibuildwheel mounts the runner's files at /host.
          CUDA_HOME: /host${{ runner.temp }}/cuda
          QKERNELS_CUDA: ${{ matrix.cuda && '1' || '0' }}
          QKERNELS_LOCAL_VERSION: ${{ matrix.suffix }}
          TORCH_CUDA_ARCH_LIST: 8.0 8.9 9.0a 10.0 12.0+PTX
      - uses: actions/upload-artifact@b7c566a772e6b6bfb58ed0dc250532a479d7789f # v6.0.0
        with:
          name: ${{ matrix.leg }}
          path: dist/*.whl
          if-no-files-found: error

  sdist:
    name: Build the sdist
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: actions/setup-python@e797f83bcb11b83ae66e0230d6156d7c80228e7c # v6.0.0
        with:
          python-version: "3.11"
      # This also proves that the sdist builds.
      - run: QKERNELS_CUDA=0 make dist
      - name: The tag names this version
        if: github.ref_type == 'tag'
        run: test -f "dist/qkernels-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: actions/upload-artifact@b7c566a772e6b6bfb58ed0dc250532a479d7789f # v6.0.0
        with:
          name: pypi-sdist
          path: dist/*.tar.gz
          if-no-files-found: error

  test:
    name: Test ${{ matrix.wheel.leg }}, Python ${{ matrix.stack.python }}, ${{ matrix.stack.torch }}
    needs: wheel
    runs-on: ${{ matrix.wheel.runner }}
    timeout-minutes: 30
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        wheel:
          - { leg: pypi-cuda12, runner: ubuntu-24.04 }
          - { leg: extra-cuda13, runner: ubuntu-24.04 }
          - { leg: pypi-aarch64, runner: ubuntu-24.04-arm }
          - { leg: pypi-macos, runner: macos-15 }
        stack:
          - { python: "3.10", torch: "torch==2.10.*" }
          - { python: "3.14", torch: "torch" }
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: actions/setup-python@e797f83bcb11b83ae66e0230d6156d7c80228e7c # v6.0.0
        with:
          python-version: ${{ matrix.stack.python }}
      - uses: actions/download-artifact@37930b1c2abaa49bbe596cd826c3c89aef350131 # v7.0.0
        with:
          name: ${{ matrix.wheel.leg }}
          path: dist
      - run: |
          python -m pip install --no-cache-dir "$TORCH" "filelock>=4" numpy safetensors tqdm
          scripts/test-wheel.sh dist/*.whl python
        env:
          TORCH: ${{ matrix.stack.torch }}

  pypi:
    name: Publish to PyPI
    if: github.event_name == 'push'
    needs: [sdist, test]
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    environment: pypi
    permissions:
      id-token: write # Trusted publishing.
    steps:
      - uses: actions/download-artifact@37930b1c2abaa49bbe596cd826c3c89aef350131 # v7.0.0
        with:
          pattern: pypi-*
          merge-multiple: true
          path: dist
      - uses: pypa/gh-action-pypi-publish@ed0c53931b1dc9bd32cbe73a98c7f6766f8a527e # v1.13.0

  github:
    name: Attach every wheel to the GitHub release
    needs: pypi
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write # Creating the release.
    steps:
      - uses: actions/download-artifact@37930b1c2abaa49bbe596cd826c3c89aef350131 # v7.0.0
        with:
          merge-multiple: true
          path: dist
      - run: gh release create "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY" --verify-tag --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
