"""Throwaway PostgreSQL and PgBouncer servers on loopback. Neither runs as root, so there they run as nobody."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from sqlalchemy import make_url

IS_ROOT = hasattr(os, "geteuid") and os.geteuid() == 0
_UNPRIVILEGED: dict[str, Any] = {"user": "nobody", "cwd": tempfile.gettempdir()} if IS_ROOT else {}


def postgres_binaries() -> Path | None:
    """The directory of initdb and pg_ctl, which Debian keeps off the PATH."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    found = shutil.which("initdb") or (debian and debian[-1])
    return Path(found).resolve().parent if found else None


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _private_directory() -> Path:
    directory = Path(tempfile.mkdtemp(prefix="transcript-store-"))
    if IS_ROOT:
        shutil.chown(directory, "nobody")
    return directory


class Postgres:
    def __init__(self, *, standby_of: "Postgres | None" = None, tls: bool = False, **settings: object) -> None:
        self.port, self._directory = free_port(), _private_directory()
        self.url = f"postgresql://store@127.0.0.1:{self.port}/postgres"
        if standby_of:
            self._run("pg_basebackup", "-d", standby_of.url, "--write-recovery-conf", "--checkpoint=fast", "--no-sync")
        else:
            self._run("initdb", "--username=store", "--auth=trust", "--encoding=UTF8", "--locale=C.UTF-8", "--no-sync")
        if tls:
            self.certificate, key = self._directory / "data/server.crt", self._directory / "data/server.key"
            request = ["openssl", "req", "-x509", "-nodes", "-subj", "/CN=127.0.0.1", "-newkey", "rsa:2048"]
            command = [*request, "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", self.certificate]
            subprocess.run(command, check=True, capture_output=True, **_UNPRIVILEGED)
            settings["ssl"] = "on"
        settings = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": "", **settings}
        with (self._directory / "data/postgresql.conf").open("a") as file:
            file.writelines(f"{name} = '{value}'\n" for name, value in settings.items())
        self.start()

    def _run(self, program: str, *arguments: str | Path, check: bool = True) -> None:
        command = [postgres_binaries() / program, "-D", self._directory / "data", *arguments]
        subprocess.run(command, check=check, stdout=subprocess.DEVNULL, stdin=subprocess.DEVNULL, **_UNPRIVILEGED)

    def start(self) -> None:
        self._run("pg_ctl", "--wait", "--log", self._directory / "log", "start")

    def crash(self, check: bool = True) -> None:
        self._run("pg_ctl", "--wait", "--silent", "--mode=immediate", "stop", check=check)

    def close(self) -> None:
        self.crash(check=False)
        shutil.rmtree(self._directory)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


@contextmanager
def own_schema(server_url: str) -> Iterator[str]:
    """The URL of a new, empty schema on the server at ``server_url``."""
    import psycopg

    schema, url = f"test_{uuid.uuid4().hex}", make_url(server_url).set(drivername="postgresql")
    with psycopg.connect(url.render_as_string(hide_password=False), autocommit=True) as connection:
        connection.execute(f"CREATE SCHEMA {schema}")
        try:
            yield url.update_query_dict({"options": f"-csearch_path={schema}"}).render_as_string(hide_password=False)
        finally:
            connection.execute("SET lock_timeout = '20s'")
            connection.execute(f"DROP SCHEMA {schema} CASCADE")


def pgbouncer_binary() -> str | None:
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


@contextmanager
def pgbouncer(server: Postgres) -> Iterator[str]:
    """The URL of a pooler in transaction mode, with two connections to ``server`` that it takes in turns."""
    port, directory = free_port(), _private_directory()
    (directory / "pgbouncer.ini").write_text(
        f"[databases]\npostgres = host=127.0.0.1 port={server.port} user=store\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
        "pool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n"
    )
    process = subprocess.Popen([pgbouncer_binary(), "-q", directory / "pgbouncer.ini"], **_UNPRIVILEGED)
    try:
        deadline = time.monotonic() + 20
        while time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.05)
        yield f"postgresql://store@127.0.0.1:{port}/postgres"
    finally:
        process.kill()
        process.wait()
        shutil.rmtree(directory)
