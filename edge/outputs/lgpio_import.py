"""Imports lgpio, the Raspberry Pi's GPIO library, without writing to the working directory.

On import, lgpio creates a named pipe in the working directory, and fails if it cannot. It keeps the
pipe open, so the directory is needed only during the import. gpiozero then uses the loaded module.
"""

import importlib
import importlib.util
import os
import sys
import tempfile
from contextlib import ExitStack, suppress


def preload_lgpio() -> None:
    """Import lgpio in a temporary working directory, if it is installed.

    The working directory is common to all threads, so call this before starting any thread that
    uses a relative path. A failure is ignored here, because the relay output reports it when it
    opens its pins.
    """
    if "lgpio" in sys.modules or importlib.util.find_spec("lgpio") is None:
        return

    with suppress(Exception), ExitStack() as exit_stack:
        temporary_directory = exit_stack.enter_context(tempfile.TemporaryDirectory())
        # Return by descriptor, because the user may lack access to a parent of the directory.
        try:
            directory_fd = os.open(".", getattr(os, "O_PATH", os.O_RDONLY))
        except PermissionError:
            # No relative path is usable in this directory, and the process cannot return to it.
            directory_fd = os.open("/", os.O_RDONLY)
        exit_stack.callback(os.close, directory_fd)
        exit_stack.callback(os.fchdir, directory_fd)

        os.chdir(temporary_directory)
        importlib.import_module("lgpio")
