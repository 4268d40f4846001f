"""The files that `pip install` builds."""

import sys
import sysconfig
from pathlib import Path


def built_file(name: str) -> Path:
    """The path of a built file or folder, such as a native library."""
    # An editable install has them in site-packages, which is not on the package's path if pytest
    # has loaded that as a plugin.
    for folder in (*sys.modules["ge_emu"].__path__, f"{sysconfig.get_path('platlib')}/ge_emu"):
        path = Path(folder, "lib", name)
        if path.exists():
            return path
    raise ImportError(f"ge-emu's {name} is not built: install the package with pip")
