"""Stands in for a container engine, so that command lines run with their own paths and ports."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.examples import ROOT
from tests.servers import children, wait_for

# Raises the loopback interface (SIOCSIFFLAGS), and holds the namespace until its input closes.
_HOLD = """
import fcntl, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
print(flush=True)
sys.stdin.read()
"""
_SYSTEM = ["/usr", "/bin", "/lib", "/lib64", "/sys", "/etc/alternatives"]
USER = 65532


class Sandbox:
    """A network with only loopback, in which each process has its own read-only root.

    So nothing that a test starts can be reached from outside, even on 0.0.0.0, or can reach out.
    """

    def __init__(self, folder, tools):
        self.folder, self.tools = folder, tools
        self.path = f"{Path(shutil.which('meshplan-server')).parent}:{sys.prefix}/bin:{tools}/bin"
        self.visible = [ROOT, Path(sys.prefix).resolve(), tools.resolve(), folder]
        self.environment = {"PYTHONPATH": f"{ROOT}/client/python", "OMP_NUM_THREADS": "1"}
        self._processes = []
        self._etc = self.files(
            hosts="127.0.0.1 localhost\n", passwd=f"meshplan:x:{USER}:{USER}::/tmp:/bin/sh\n"
        )
        unshare = ["unshare", "--map-root-user", "--net", sys.executable, "-c", _HOLD]
        self._holder = subprocess.Popen(unshare, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline(), "these tests need user namespaces"

    def files(self, **texts):
        """A new folder with these files."""
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        for name, text in texts.items():
            (folder / name).write_text(text)
        return folder

    def resolve(self, *names):
        with (self._etc / "hosts").open("a") as hosts:
            hosts.writelines(f"127.0.0.1 {name}\n" for name in names)

    def start(self, *command, env=None, mounts=None, hostname="localhost", **options):
        """Runs it as process 1. `mounts` maps paths to folders; by default there is only /tmp."""
        mounts = {"/tmp": self.files()} if mounts is None else mounts
        wrap = ["nsenter", f"--target={self._holder.pid}", "--user", "--net"]
        wrap += ["--preserve-credentials", self.tools / "bin/bwrap", "--die-with-parent"]
        wrap += ["--unshare-user", "--uid", USER, "--gid", USER, "--unshare-pid", "--as-pid-1"]
        wrap += ["--unshare-uts", "--hostname", hostname, "--proc", "/proc", "--dev", "/dev"]
        for path, folder in mounts.items():
            wrap += ["--bind", folder, path]
        for path in _SYSTEM + self.visible:
            wrap += ["--bind" if path == self.folder else "--ro-bind-try", path, path]
        for file in self._etc.iterdir():
            wrap += ["--ro-bind", file, f"/etc/{file.name}"]
        wrap += ["--remount-ro", "/", "--chdir", options.pop("cwd", "/")]
        variables = {"PATH": f"{self.path}:/usr/bin:/bin", "HOME": "/tmp"} | self.environment
        process = subprocess.Popen(
            [*map(str, wrap), *map(str, command)], env=variables | (env or {}), text=True, **options
        )
        self._processes.append(process)
        return process

    def serve(self, *command, **options):
        """Starts a server or a worker, and waits until it listens."""
        process = self.start(*command, stdout=subprocess.PIPE, **options)
        assert process.stdout.readline().startswith("listening on "), process.wait()
        return process

    def attempt(self, *command, input="", **options):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = self.start(*command, **pipes, **options)
        output, errors = process.communicate(input, timeout=300)
        return subprocess.CompletedProcess(command, process.returncode, output, errors)

    def run(self, *command, **options):
        """The output of a command that must succeed."""
        result = self.attempt(*command, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def wait_for(self, *command, **options):
        wait_for(lambda: self.attempt(*command, **options).returncode == 0)

    def close(self):
        for process in reversed(self._processes):
            if process.poll() is None:
                stop(process, signal.SIGKILL)
        self._holder.communicate()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def stop(process, number=signal.SIGTERM):
    """Signals process 1 alone, as an engine does, and returns its exit status."""
    for pid in children(process.pid):
        os.kill(pid, number)
    return process.wait(timeout=60)
