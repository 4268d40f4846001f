"""Python runs this as it starts. Any release may, so it keeps to the oldest syntax.

A shim named `onnxruntime` would make that package seem to be installed where it is not.
"""

import os
import sys

if sys.version_info >= (3, 8):  # noqa: UP036
    import ge_emu_import_hook

    ge_emu_import_hook.install()

# Run the sitecustomize that this one hides. If there is none, Python expects the ImportError.
_this_module = sys.modules.pop(__name__)
_folder = os.path.dirname(__file__)  # noqa: PTH120
_places = [index for index, entry in enumerate(sys.path) if entry == _folder]
sys.path[:] = [entry for entry in sys.path if entry != _folder]
try:
    import sitecustomize  # noqa: F401
finally:
    for _index in _places:
        sys.path.insert(_index, _folder)
