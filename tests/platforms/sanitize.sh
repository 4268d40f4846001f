#!/usr/bin/env bash
# The native kernels under AddressSanitizer and UBSan, on each instruction set.
set -euo pipefail
cd "$(dirname "$0")/../.."
work=build/sanitize
"${PYTHON:-python3}" -m venv $work/venv
flags="-O1 -fsanitize=address,undefined -fno-sanitize-recover=all -fno-sanitize=vptr"
$work/venv/bin/pip install --quiet . -C build-dir=$work/build -C install.strip=false \
    -C cmake.build-type=None -C "cmake.define.CMAKE_CXX_FLAGS=$flags"
# libstdc++ must be there from the start, or the sanitizer cannot follow an exception.
LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)" \
    ASAN_OPTIONS=detect_leaks=0 $work/venv/bin/python tests/platforms/native_conformance.py "${1:-12}"
