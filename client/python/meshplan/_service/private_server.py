"""Starts a meshplan-server for one client that was given no address.

Only the same user can reach it, and it ends with the client's process even if that is killed.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import weakref

from meshplan._service.executables import find_program

_MAX_FOLDER_BYTES = 70  # The address of a Unix socket has room for about 100.


class PrivateServer:
    """Listens on a Unix socket in a 0700 folder, and ends with this object or process."""

    def __init__(self) -> None:
        program = find_program("meshplan-server", ", or name a running server in MESHPLAN_SERVER")
        short = len(os.fsencode(tempfile.gettempdir())) <= _MAX_FOLDER_BYTES
        folder = tempfile.mkdtemp(prefix="meshplan-", dir=None if short else "/tmp")
        self.address = f"unix:{folder}/socket"
        flags = {"listen": self.address, "owner": os.getpid(), "workers": 1, "shutdown_grace": 0}
        flags["python"] = sys.executable
        # In a session of its own, it survives a Ctrl-C that its owner survives.
        self._process = subprocess.Popen(
            [program, *(f"--{flag}={value}" for flag, value in flags.items())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self.stop = weakref.finalize(self, _stop, self._process, folder, os.getpid())
        assert self._process.stdout is not None
        with self._process.stdout as output:
            if not output.readline().startswith(b"listening on "):
                self.stop()
                raise ConnectionError(f"{program} did not start; standard error says why")

    def is_alive(self) -> bool:
        return self._process.poll() is None


def _stop(process: "subprocess.Popen[bytes]", folder: str, owner: int) -> None:
    if os.getpid() != owner:  # A forked child, such as a data loader's, is ending.
        return
    process.terminate()
    try:
        process.wait(timeout=10)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    shutil.rmtree(folder, ignore_errors=True)
