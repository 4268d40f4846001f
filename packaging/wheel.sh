#!/usr/bin/env bash
# Builds a manylinux wheel into dist/, for x86_64 or aarch64, on a machine of either kind.
#     packaging/wheel.sh [ARCHITECTURE]
# It needs micromamba: conda-forge has compilers that link against glibc 2.17, the oldest
# that their C++ library allows.
set -euo pipefail
cd "$(dirname "$0")/.."
architecture=${1:-$(uname -m)}
case $architecture in
    x86_64) platform=linux-64 gcc=12 ;;
    aarch64) platform=linux-aarch64 gcc=14 ;;
    *) echo "error: give x86_64 or aarch64, not $architecture" >&2 && exit 2 ;;
esac
command -v micromamba >/dev/null || {
    echo "error: install micromamba first, or build for this machine alone with: pip wheel ." >&2
    exit 2
}
work=$PWD/build/wheel-$architecture
tools=$work/tools/bin
[ -d "$work/compiler" ] || micromamba create --yes --prefix "$work/compiler" \
    --channel conda-forge "gxx_impl_$platform=$gcc" "sysroot_$platform=2.17" >/dev/null
"${PYTHON:-python3}" -m venv "$work/tools"
# pip would fetch the build's own tools for the target, and they could not run here.
"$tools/pip" install --quiet auditwheel patchelf cmake ninja grpcio-tools scikit-build-core
rm -rf "$work/built"
# An old system's libstdc++ lacks C++17, so each library carries the little that it uses.
PATH=$tools:$PATH _PYTHON_HOST_PLATFORM=linux-$architecture pip wheel --quiet --no-deps . \
    --no-build-isolation --wheel-dir "$work/built" -C "build-dir=$work/cmake" \
    -C cmake.define.CMAKE_SYSTEM_NAME=Linux -C "cmake.define.CMAKE_SYSTEM_PROCESSOR=$architecture" \
    -C "cmake.define.CMAKE_C_COMPILER=$work/compiler/bin/$architecture-conda-linux-gnu-gcc" \
    -C "cmake.define.CMAKE_CXX_COMPILER=$work/compiler/bin/$architecture-conda-linux-gnu-g++" \
    -C cmake.define.CMAKE_MODULE_LINKER_FLAGS=-static-libstdc++
PATH=$tools:$PATH auditwheel repair --wheel-dir dist "$work"/built/*.whl
