#!/usr/bin/env bash
# Installs the last commit in three ways, each in a clean environment with no extras, and runs the
# demo away from the checkout. The wheel gets the oldest dependencies that pyproject.toml admits,
# and the sdist gets NEWEST_PYTHON.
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
tools/bin/python -m build --outdir dist source >/dev/null

try() {
    "$2" -m venv "$1"
    "$1/bin/pip" install --quiet "${@:3}"
    "$1/bin/ge-emu" demo --output "$1/demo" >/dev/null
    echo "$1, $("$1/bin/python" -V): the demo runs with" \
        $("$1/bin/pip" freeze | grep -E '^(numpy|onnx|onnxruntime)==')
}
try wheel "$python" dist/*.whl "${oldest[@]}"
try sdist "${NEWEST_PYTHON:-python3.13}" dist/*.tar.gz
try git "$python" "git+file://$checkout"
