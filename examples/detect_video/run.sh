#!/usr/bin/env bash
# Compiles a YOLOv8 detector, builds the program, and prints the boxes in each frame of a video.
#     run.sh MODEL.onnx VIDEO.h264
set -euo pipefail
here=$(dirname "$0")
chip=$(python3 -c 'import acl; print(acl.get_soc_name())')
atc --model="$1" --framework=5 --output=detector --soc_version="$chip" \
    --input_shape=images:1,3,640,640 --insert_op_conf="$here/aipp.cfg"
cmake -S "$here" -B build >/dev/null
cmake --build build >/dev/null
build/detect_video detector.om "$2"
