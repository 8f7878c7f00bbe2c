# Shared by the scripts in this folder.
# shellcheck shell=bash

LOCALSTACK=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
TOOLS=${TFLATCH_TOOLS_DIR:-$LOCALSTACK/.tools}
RUN=${TFLATCH_RUN_DIR:-$LOCALSTACK/.run}/emulators
export LOCALSTACK TOOLS RUN

say() { printf 'localstack: %s\n' "$*" >&2; }

die() {
  say "$*"
  exit 1
}

# need PROGRAM ADVICE
need() {
  command -v "$1" >/dev/null 2>&1 || die "$1 is not installed. $2"
}

need_cargo() {
  need cargo "Install Rust 1.95 or later: https://rustup.rs"
  need cc "Install a C compiler: 'apt-get install build-essential' or 'xcode-select --install'."
}

need_emulator_tools() {
  need curl "Install it with your system's package manager."
  need ps "Install it with 'apt-get install procps'."
}

# started_at PID   Tells a process from a later one that has been given the same id.
started_at() {
  ps -o lstart= -p "$1" 2>/dev/null || true
}
