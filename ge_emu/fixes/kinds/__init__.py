"""The built-in fixes, a file for each kind. Importing this package registers them all."""

import importlib

# Fixes run in the order in which they are defined, which sorted imports would not keep.
_KINDS = (
    "low_opset",
    "whole_model",
    "new_ops",
    "fourier",
    "contrib",
    "contrib_attention",
    "rewrites",
    "indexing",
    "assignments",
    "windows",
    "resizes",
    "recurrent",
    "opset",
    "qdq",
    "ai_cpu",
    "stable_forms",
    "angles",
    "rescale",
)
for _kind in _KINDS:
    importlib.import_module(f"{__name__}.{_kind}")
