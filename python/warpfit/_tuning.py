"""How `warpfit tune --program` gets into the processes of a program."""

import os

#: The command sets this for the program that it runs, so that all of that program's processes take part.
SESSION_VARIABLE = "_WARPFIT_TUNE_SESSION"


def watch_if_asked() -> None:
    if session := os.environ.get(SESSION_VARIABLE):
        from warpfit._cli.tune.watcher import Session

        Session.decode(session).watcher().__enter__()  # For the life of the process.
