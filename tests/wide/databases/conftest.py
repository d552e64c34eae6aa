import os
import socket
import tempfile

import pytest

from tests.engines import servers


@pytest.fixture(autouse=True)
def other_drivers(monkeypatch):
    monkeypatch.syspath_prepend(servers.ENGINES / "database-drivers")


@pytest.fixture(scope="module")
def postgres():
    with servers.postgres("timezone=America/New_York") as uri:
        yield uri


@pytest.fixture(scope="module")
def mariadb():
    """The port of a server that takes any login, and whose clocks change for the summer."""
    home, port = servers.ENGINES / "mariadb", servers.free_port()
    libraries = ":".join(str(path) for path in home.glob("**/lib/*-linux-gnu"))

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with tempfile.TemporaryDirectory(prefix="mariadb-") as folder:
        os.mkdir(f"{folder}/data")
        command = [home / "usr/sbin/mariadbd", "--no-defaults", f"--basedir={home}/usr", f"--datadir={folder}/data"]
        command += ["--bind-address=127.0.0.1", f"--port={port}", f"--socket={folder}/socket", "--skip-grant-tables"]
        command += ["--innodb-flush-log-at-trx-commit=0", "--character-set-server=utf8mb4", "--sql-mode="]
        command += ["--user=root"] if os.geteuid() == 0 else []
        with servers._running(command, folder, listens, {"LD_LIBRARY_PATH": libraries, "TZ": "America/New_York"}):
            yield port
