#!/usr/bin/env bash
# Installs the last commit in three ways, each in a clean environment with no extras, and runs the
# demo away from the checkout. The wheel, which `make wheel` has left in dist/, gets no compiler and
# the oldest dependencies that pyproject.toml admits. The sdist gets NEWEST_PYTHON.
set -euo pipefail
cd "$(dirname "$0")/../.."
checkout=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python=${PYTHON:-python3}
mapfile -t oldest < <(sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\([0-9.]*\).*/\1==\2.*/p' pyproject.toml)
git clone --quiet . "$work/source"
cd "$work"
"$python" -m venv tools
tools/bin/pip install --quiet build
tools/bin/python -m build --sdist --outdir dist source >/dev/null

try() {
    "$2" -m venv "$1"
    PATH=${path:-$PATH} "$1/bin/pip" install --quiet --no-compile "${@:3}"
    PATH=${path:-$PATH} "$1/bin/ge-emu" demo --output "$1/demo" >/dev/null
    echo "$1, $("$1/bin/python" -V): the demo runs with" \
        $("$1/bin/pip" freeze | grep -E '^(numpy|onnx|onnxruntime)==')
}
path=$work/wheel/bin try wheel "$python" "$checkout"/dist/*manylinux*"$(uname -m)".whl "${oldest[@]}"
try sdist "${NEWEST_PYTHON:-python3.13}" dist/*.tar.gz
try git "$python" "git+file://$checkout"
