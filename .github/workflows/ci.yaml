name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/toolchain
      - name: Lint and test
        run: sudo --preserve-env env "PATH=$PATH" "HOME=$HOME" .ci/run

  oldest-kubernetes:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/toolchain
      - name: End-to-end tests
        run: sudo --preserve-env env "PATH=$PATH" "HOME=$HOME" LAB_KUBERNETES=1.25.3 scripts/e2e

  dockerfile:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: docker build --file daemonset/Dockerfile --tag extip .
      - run: docker run --rm --network none extip --version
