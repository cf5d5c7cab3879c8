"""Tuning files of a test's own."""

import contextlib
import os
from unittest import mock

from warpfit import _native
from warpfit._explain import intercept

HEADING = "warpfit tuning records, format 1\n"


@contextlib.contextmanager
def tuning_from(path):
    """Calls take their records from `path`, as it is on entry and at each `_native.reload_tuning()`."""
    try:
        with mock.patch.dict(os.environ, WARPFIT_TUNING=str(path)):
            _native.reload_tuning()
            yield path
    finally:
        _native.reload_tuning()


@contextlib.contextmanager
def trying(choice):
    _native.try_choice(choice)
    try:
        yield
    finally:
        _native.try_choice(None)


def candidates(call, gpu):
    return _native.candidates(*intercept(call.function, call.args, call.options), gpu)


def record_of(found, index=1):
    """What tuning would save if that candidate won."""
    untuned, chosen = found["candidates"][0], found["candidates"][index]
    return {
        "problem": found["problem"],
        "gpu": found["gpu"],
        "choice": chosen["choice"],
        "plans": f"{untuned['fingerprint']} -> {chosen['fingerprint']}",
        "time": "2.0 -> 1.0 us",
    }


def text_of(record):
    return "".join(f"{key} {value}\n" for key, value in record.items())
