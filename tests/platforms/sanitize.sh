#!/usr/bin/env bash
# The native kernels under AddressSanitizer and UBSan.
#     make sanitize LENGTH=long    12 cases of each op, on each instruction set of this CPU
#     make sanitize                one case, on the default set. It is built unoptimised, since
#                                  the build takes longer than the run.
set -euo pipefail
cd "$(dirname "$0")/../.."
sets=$(python3 -c 'from ge_emu.runtime.library import *; print(*instruction_sets())')
length=${1:-long} cases=12 flags=-O1
[ "$length" != short ] || sets=${sets%% *} cases=1 flags=-O0
flags+=" -fsanitize=address,undefined -fno-sanitize-recover=all -fno-sanitize=vptr"
work=$PWD/build/sanitize-$length
cmake -S native -B "$work/cmake" -DCMAKE_CXX_FLAGS="$flags" >/dev/null
cmake --build "$work/cmake" --parallel 2 --target ge_emu $(printf 'ge_emu_%s ' $sets) >/dev/null
rm -rf "$work/ge_emu" && mkdir "$work/ge_emu"
ln -s "$PWD"/{ge_emu/*,op_defs,passes,models} "$work/ge_emu"
ln -s ../cmake "$work/ge_emu/lib"
# -S hides the editable install. libstdc++ must be there from the start, or the sanitizer cannot
# follow an exception.
PYTHONPATH=$work:$(python3 -c 'import site; print(site.getsitepackages()[0])') \
    LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)" \
    ASAN_OPTIONS=detect_leaks=0 python3 -S tests/platforms/native_conformance.py $cases $sets
