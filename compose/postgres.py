"""PostgreSQL with one user and one database, both called `orderlane`."""

import os
import pwd
import secrets
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psycopg

from .files import create_directory_atomically, write_private_file
from .packages import fetch_conda_environment
from .ports import HOST
from .privileges import SharedPaths, get_command_prefix, install_environment, is_root
from .processes import spawn_process
from .server import LocalServer

POSTGRES_SPEC = "postgresql=18"
USER = DATABASE = "orderlane"
PROBE_TIMEOUT_SECONDS = 2

DEFAULT_SETTINGS = {"shared_buffers": "512MB", "max_wal_size": "4GB", "timezone": "UTC"}

_INITDB_OPTIONS = (f"--username={USER}", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C")


class Postgres(LocalServer):
    name = "postgres"
    title = "PostgreSQL"
    port_count = 1
    stop_signal = signal.SIGINT  # SIGTERM would wait for every client to disconnect.
    reserved_settings = ("port", "listen_addresses", "unix_socket_directories", "data_directory")

    @property
    def _identifying_path(self) -> str:
        return str(self.data_directory)

    @property
    def _password_file(self) -> Path:
        return self.directory / "password"

    def _is_server(self, command: Sequence[str]) -> bool:
        has_data_option = list(command[1:3]) == ["-D", self._identifying_path]
        return has_data_option and command[0].endswith("/postgres")

    def get_address(self, ports: Sequence[int]) -> str:
        password = self._password_file.read_text()
        return f"postgresql://{USER}:{password}@{HOST}:{ports[0]}/{DATABASE}"

    def _fetch_packages(self) -> None:
        self._install_prefix = install_environment(POSTGRES_SPEC)

    def launch_process(self, ports: Sequence[int]) -> subprocess.Popen[bytes]:
        if not self.data_directory.exists():
            self._initialize_data()
        # Delete the stale pid file: PostgreSQL fails to start if another process reuses the pid.
        (self.data_directory / "postmaster.pid").unlink(missing_ok=True)
        listener = {"listen_addresses": HOST, "port": ports[0], "unix_socket_directories": ""}
        settings = {**DEFAULT_SETTINGS, **self.settings, **listener}
        options = [f"--{name}={value}" for name, value in settings.items()]
        with SharedPaths() as paths:
            # The first -D identifies the process, and PostgreSQL uses the last -D.
            directories = "-D", self._identifying_path, "-D", paths.share_path(self.data_directory)
            return self._spawn_program("postgres", *directories, *options, paths=paths)

    def _initialize_data(self) -> None:
        write_private_file(self._password_file, secrets.token_hex(24).encode())
        with create_directory_atomically(self.data_directory) as directory, SharedPaths() as paths:
            data_option = "-D", paths.share_path(directory)
            password_option = f"--pwfile={paths.share_path(self._password_file)}"
            initdb_command = "initdb", *data_option, password_option, *_INITDB_OPTIONS
            self.wait_for_initialization(self._spawn_program(*initdb_command, paths=paths))
            command = "postgres", "--single", *data_option, "--exit_on_error=on", "postgres"
            statement = f"CREATE DATABASE {DATABASE}\n"
            child = self._spawn_program(*command, paths=paths, stdin_text=statement)
            self.wait_for_initialization(child)

    def _spawn_program(
        self, program: str, *arguments: str, paths: SharedPaths, stdin_text: str = ""
    ) -> subprocess.Popen[bytes]:
        return spawn_process(
            [*get_command_prefix(), str(self._install_prefix / "bin" / program), *arguments],
            self.directory,
            self.log_file,
            {"LC_ALL": "C", **self._create_user_environment()},
            stdin_text,
            cwd=Path("/") if is_root() else None,
            pass_fds=paths.descriptors,
        )

    def _create_user_environment(self) -> dict[str, str]:
        """Returns nss_wrapper variables if the uid has no user name, which PostgreSQL requires.

        Containers often run under a uid with no passwd entry.
        """
        user_id, group_id = os.geteuid(), os.getegid()
        with suppress(KeyError):
            pwd.getpwuid(user_id)
            return {}
        passwd_file, group_file = self.directory / "passwd", self.directory / "group"
        write_private_file(passwd_file, f"{USER}:x:{user_id}:{group_id}::/:/bin/sh\n".encode())
        write_private_file(group_file, f"{USER}:x:{group_id}:\n".encode())
        library = fetch_conda_environment("nss_wrapper") / "lib" / "libnss_wrapper.so"
        return {
            "LD_PRELOAD": str(library),
            "NSS_WRAPPER_PASSWD": str(passwd_file),
            "NSS_WRAPPER_GROUP": str(group_file),
        }

    def probe_readiness(self, address: str) -> str | None:
        try:
            # Override the caller's PG* variables, which could fail the probe of a healthy server.
            psycopg.connect(
                address, connect_timeout=PROBE_TIMEOUT_SECONDS, sslmode="disable", options=""
            ).close()
        except psycopg.OperationalError as error:
            return " ".join(str(error).split())
        return None
