name: CI

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --component clippy,rustfmt
      - run: .ci/run

  # The emulators' suites need Linux. These are the tests that do not.
  native:
    strategy:
      fail-fast: false
      matrix:
        include:
          - system: macos-15
            tests: tests/quick
          - system: windows-2025
            tests: cargo test --locked -p tflatch-protocol -p tflatch-model -p tflatch-simulation
    runs-on: ${{ matrix.system }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN"
      - run: cargo build --locked -p tflatch-cli -p terraform-provider-tflatch
      - run: target/debug/tflatch --version
      - run: ${{ matrix.tests }}

  portability:
    if: github.event_name == 'push'
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --component clippy
      - run: |
          sudo apt-get update
          sudo apt-get install --yes gcc-mingw-w64-x86-64 nasm qemu-user-static wine wine64 wine64-preloader
      # One check runs in an empty root, which takes a user namespace.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: tests/portability

  # Only a Mac can link for all three systems.
  release:
    if: github.ref_type == 'tag'
    needs: [linux, native, portability]
    runs-on: macos-15
    timeout-minutes: 240
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: |
          rustup toolchain install "$RUSTUP_TOOLCHAIN"
          rustup target add {x86_64,aarch64}-{unknown-linux-musl,apple-darwin} x86_64-pc-windows-gnu
          brew install mingw-w64 nasm
      - name: Check that the tag is the version
        run: '[[ $(cargo pkgid --package tflatch) == *[@#]"${GITHUB_REF_NAME#v}" ]]'
      - run: release/build
      - name: Sign the provider's checksums, if there is a key
        env:
          KEY: ${{ secrets.PROVIDER_SIGNING_KEY }}
        run: |
          [[ -n $KEY ]] || exit 0
          gpg --batch --import <<<"$KEY"
          gpg --batch --detach-sign target/dist/release/*_SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --notes-file CHANGELOG.md target/dist/release/*
        env:
          GH_TOKEN: ${{ github.token }}
