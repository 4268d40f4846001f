#!/usr/bin/env bash
# Installs the last commit in four ways, each in a clean environment with no extras, and runs the
# demo and the virtual card away from the checkout. The last way needs micromamba, as do the
# Pythons without ge-emu that follow.
# The wheel, which `make wheel` has left in dist/, gets no compiler and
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
    PATH=${path:-$PATH} "$1/bin/ge-emu" exec --strict -- "$1/bin/python" -c \
        'import acl; acl.rt.set_device(0); exit(acl.rt.free(acl.rt.malloc(64, 0)[0]))'
    echo "$1, $("$1/bin/python" -V): the demo and the card run with" \
        $("$1/bin/pip" freeze | grep -E '^(numpy|onnx|onnxruntime)==')
}
path=$work/wheel/bin try wheel "$python" "$checkout"/dist/*manylinux*"$(uname -m)".whl "${oldest[@]}"
try sdist "${NEWEST_PYTHON:-python3.13}" dist/*.tar.gz
try git "$python" "git+file://$checkout"

# conda-forge builds Python against an old glibc, so it lacks some of the functions in `os`.
micromamba create --quiet --yes --prefix "$work/conda-forge" --channel conda-forge python=3.12
try conda "$work/conda-forge/bin/python" "$checkout"/dist/*manylinux*"$(uname -m)".whl

# A board's own Python is old, and has no ge-emu. Each program checks its own results.
cp source/tests/data/programs/{pyacl,ais_bench}_checks.py .
mkdir models
wheel/bin/python -c 'import ge_emu, onnx.parser
text = """<ir_version: 10, opset_import: ["" : 17]> m (float[2,3] x) => (float[2,3] y) { y = Neg(x) }"""
ge_emu.compile(onnx.parser.parse_model(text)).save("models/neg.om")'
for versions in "python=3.8 numpy=1.19" "python=3.9 numpy=1.24" "python numpy"; do
    micromamba create --quiet --yes --prefix "$work/board" --channel conda-forge $versions
    for program in *_checks.py; do
        wheel/bin/ge-emu exec -- board/bin/python "$program" 2>reports || { cat reports; exit 1; }
        test "$(grep -c "^ge-emu: .*$program:" reports)" = "$(grep -c '  # report: ' "$program")"
    done
    echo "$(board/bin/python -V) with no ge-emu: pyACL and ais_bench run"
    rm -rf board
done

# pytest loads our plugin in every project of the environment, so an old one must still run.
echo 'def test_unrelated(): pass
def test_card(virtual_card): import acl' >test_other.py
for versions in "pytest==6.2.5 pluggy==0.13.1" "pytest==7.2.1 pluggy==1.0.0"; do
    wheel/bin/pip install --quiet $versions
    wheel/bin/pytest -q test_other.py
done
