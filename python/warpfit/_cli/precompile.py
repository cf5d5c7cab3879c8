"""Fill the kernel cache for a named GPU, for example in a container image.

This needs NVRTC but no GPU. With no problem given, it compiles the kernels that common models use.
WARPFIT_CACHE_DIR names the cache's folder.
"""

import argparse

from warpfit import _native
from warpfit._cli.operations import Call, add_operations, all_operations
from warpfit._explain import intercept

EXAMPLES = [
    "warpfit precompile --gpu h100",
    "warpfit precompile attention --gpu a100 --gpu t4 --head-dim 256 --dtype fp16 --softcap 50",
]


def configure(command: argparse.ArgumentParser) -> None:
    profiles = ", ".join(_native.profiles())
    command.add_argument(
        "--gpu", action="append", default=[], metavar="PROFILE", help=f"one of: {profiles}; repeatable"
    )
    for parser in add_operations(command, required=False):
        parser.add_argument("--gpu", action="append", dest="more_gpus", metavar="PROFILE", help=f"one of: {profiles}")


def run(arguments: argparse.Namespace) -> int:
    gpus = [_native.find_profile(gpu) for gpu in [*arguments.gpu, *getattr(arguments, "more_gpus", [])]]
    if not gpus:
        raise ValueError(f"warpfit precompile: name a GPU with --gpu, one of: {', '.join(_native.profiles())}")
    calls: list[Call] = []
    for operation in [arguments.operation] if arguments.operation else all_operations():
        flags = operation.given_flags(arguments)
        calls += operation.calls_of_any_size(flags) if flags else operation.common_calls()

    paths = set()
    for gpu in gpus:
        for call in calls:
            for kernel in _native.precompile(*intercept(call.function, call.args, call.options), gpu):
                if kernel["path"] not in paths:
                    paths.add(kernel["path"])
                    state = "compiled" if kernel["compiled"] else "present"
                    print(f"{state:9} {kernel['target']:11} {kernel['name']}", flush=True)
    print(f"Kernels for {', '.join(gpus)} in {_native.cache_status()['folder']}: {len(paths)}")
    return 0
