#!/usr/bin/env bash
# A recipe as it would run on a card:
#     ge-emu export resnet18 -o resnet18.onnx
#     ge-emu exec --soc Ascend310B4 -- bash examples/classify/run.sh resnet18.onnx cat.jpg
set -euo pipefail
here=$(dirname "$0")
model=$1
shift

chip=$(npu-smi info | awk '$4 == "|" && $5 ~ /OK|Alarm/ { print $3; exit }')
atc --model="$model" --framework=5 --output=classifier --soc_version="Ascend$chip" \
    --input_shape=image:1,3,224,224 --insert_op_conf="$here/aipp.cfg"
python3 "$here/classify.py" classifier.om "$@"
