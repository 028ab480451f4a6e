name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  checks:
    runs-on: ubuntu-latest
    # It has nvcc and NCCL, and its clang-format is version 14, as Debian 12's is. No GPU is needed.
    container: nvidia/cuda:13.0.0-devel-ubuntu22.04
    timeout-minutes: 45
    steps:
      - run: apt-get update -qq && apt-get install -y -qq git curl ca-certificates
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
      - run: .ci/run
