"""The two kinds of store, as tests start and inspect them."""

import contextlib
import itertools
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import tempfile
from pathlib import Path

from tests.servers import children, is_running, reserve_port, wait_for

NOBODY = 65534


class SqliteStore:
    def __init__(self, path):
        self.location = path
        self.flag = f"--store={path}"

    def execute(self, sql):
        """Returns the first column, as text."""
        with contextlib.closing(sqlite3.connect(self.location, timeout=60)) as database, database:
            return [str(row[0]) for row in database.execute(sql)]

    def set_version(self, version):
        self.execute(f"PRAGMA user_version = {version}")


class PostgresStore:
    def __init__(self, server, name):
        self.location = f"postgresql://meshplan@127.0.0.1:{server.port}/{name}"
        self.flag = f"--store={self.location}"

    def execute(self, sql):
        command = ["psql", "-XAtq", "-v", "ON_ERROR_STOP=1", "-c", sql, self.location]
        return subprocess.check_output(command, text=True).splitlines()

    def set_version(self, version):
        self.execute(f"INSERT INTO meshplan_schema VALUES ({version})")


class Postgres:
    """A real PostgreSQL on a loopback port."""

    def __init__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="meshplan-postgres-", dir="/tmp"))
        self._programs = Path(shutil.which("postgres")).parent
        self._options = {"cwd": self._folder, "stdout": subprocess.DEVNULL, "env": {}}
        # It refuses to run as root, and another user may not be able to enter the checkout.
        if os.geteuid() == 0:
            self._programs = _copy_installation(self._programs.parent, self._folder / "copy")
            os.chown(self._folder, NOBODY, NOBODY)
            self._options |= {"user": NOBODY, "group": NOBODY, "extra_groups": []}
        self._reservation = reserve_port()
        self.port = self._reservation.getsockname()[1]
        self._names = (f"store{number}" for number in itertools.count())
        initdb = [self._programs / "initdb", "data", "-U", "meshplan", "-A", "trust", "-E", "UTF8"]
        subprocess.run([*initdb, "--no-sync", "--no-locale"], check=True, **self._options)
        self.start()

    def start(self):
        # Tests kill processes and not the machine, so what is written needs no flush.
        settings = [f"port={self.port}", "listen_addresses=127.0.0.1", "unix_socket_directories="]
        flags = [f"--{each}" for each in (*settings, "fsync=off", "log_min_messages=panic")]
        command = [self._programs / "postgres", "-D", "data", *flags]
        self._process = subprocess.Popen(command, **self._options)
        ready = ["pg_isready", "-q", "-h", "127.0.0.1", "-p", str(self.port), "-U", "meshplan"]
        wait_for(lambda: self._process.poll() is not None or subprocess.call(ready) == 0)
        assert self._process.poll() is None, "PostgreSQL did not start"

    def send(self, number):
        """Sends a signal to all its processes, and returns their ids."""
        self._process.send_signal(signal.SIGSTOP)  # So that it starts no more children.
        pids = [*children(self._process.pid), self._process.pid]
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
        return pids

    def kill(self):
        doomed = self.send(signal.SIGKILL)
        self._process.wait()
        wait_for(lambda: not any(map(is_running, doomed)))

    def new_store(self):
        name = next(self._names)
        PostgresStore(self, "postgres").execute(f"CREATE DATABASE {name}")
        return PostgresStore(self, name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()
        self._reservation.close()
        shutil.rmtree(self._folder)


def _copy_installation(prefix, target):
    programs = [prefix / "bin/postgres", prefix / "bin/initdb"]
    needed = subprocess.check_output(["ldd", *programs], text=True)
    files = {
        *programs,
        *(Path(os.path.normpath(each)) for each in re.findall(r"=> (/\S+)", needed)),
    }
    for pattern in (
        "lib/plpgsql.so",
        "lib/dict_snowball.so",
        "share/*.*",
        "share/extension/plpgsql*",
        "share/timezonesets/*",
        "share/tsearch_data/*",
    ):
        files.update(prefix.glob(pattern))
    for file in files:
        if file.is_file() and file.is_relative_to(prefix):
            (copy := target / file.relative_to(prefix)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)
    subprocess.run(["chmod", "-R", "a+rX", target], check=True)
    return target / "bin"
