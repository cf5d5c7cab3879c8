"""Fresh processes, for what the runtime settles once in each. They start fast, because they do without PyTorch."""

import os
import subprocess
import sys
from pathlib import Path

from warpfit import _native

# Loads the module alone: importing the package would import PyTorch.
_PRELUDE = f"""
import importlib.util
_native = importlib.util.module_from_spec(
    importlib.util.spec_from_file_location("warpfit._native", {_native.__file__!r})
)
"""


def start(code, **environment):
    """Starts Python on `code`, which can use `_native`. It has no tuning records, and only the given WARPFIT_*."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("WARPFIT_")}
    return subprocess.Popen(
        [sys.executable, "-c", _PRELUDE + code],
        env=inherited | {"WARPFIT_TUNING": "off"} | {name: str(value) for name, value in environment.items()},
        cwd=Path(__file__).parents[1],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """Waits for a process that must succeed, and returns its standard output and standard error."""
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return output, errors


def run(code, **environment):
    return finish(start(code, **environment))
