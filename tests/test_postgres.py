"""examples/postgres, against a real server."""

import glob
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import psycopg2
import pytest

from tests.support.clips import write_wav

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[1] / "examples/postgres/dagster.yaml"
PASSWORD = "sesame @/:#%"


@pytest.fixture
def postgres(monkeypatch):
    """A server on the loopback address, named by the variables that libpq and the example read."""
    initdb = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    if not initdb:
        pytest.skip("needs a Postgres server: initdb is not on PATH or under /usr/lib/postgresql")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for name, value in {"PGHOST": "127.0.0.1", "PGPORT": port, "PGUSER": "dagster", "PGPASSWORD": PASSWORD}.items():
        monkeypatch.setenv(name, str(value))
    user = "nobody" if os.geteuid() == 0 else None  # Postgres refuses to run as root

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # no other user can enter pytest's folders

        def run(program, *arguments):
            subprocess.run([Path(initdb).resolve().with_name(program), *arguments], user=user, cwd=folder, check=True)

        if user:
            shutil.chown(folder, user)
        Path(folder, "password").write_text(PASSWORD)
        run("initdb", "data", "-U", "dagster", "--pwfile=password", "--auth=scram-sha-256", "--no-sync", "-E", "UTF8")
        run("pg_ctl", "start", "-D", "data", "-o", f"-h 127.0.0.1 -p {port} -k '' -F")
        try:
            run("createdb", "dagster")
            yield
        finally:
            run("pg_ctl", "stop", "-D", "data", "-m", "immediate")


def test_a_run_is_stored_in_postgres_and_the_password_is_not(postgres, mtk, whispervq_checkpoint):
    mtk("init")
    shutil.copy(EXAMPLE, ".dagster")
    write_wav("talks/a.wav")
    Path("mtk.toml").write_text(f'[speech]\nsources = "talks"\ncheckpoint = "{whispervq_checkpoint}"')

    script = '. ./env.sh && "$0" -m dagster asset materialize --select whispervq_tokens'
    subprocess.run(["sh", "-c", script, sys.executable], check=True)

    with closing(psycopg2.connect(dbname="dagster")) as connection, connection.cursor() as cursor:

        def rows(query):
            cursor.execute(query)
            return cursor.fetchall()

        assert rows("SELECT status FROM runs") == [("SUCCESS",)]
        assert rows("SELECT asset_key FROM asset_keys") == [('["whispervq_tokens"]',)]
        assert rows("SELECT execution_status FROM asset_check_executions") == [("SUCCEEDED",)] * 2
        assert "sesame" not in str(rows("SELECT run_body FROM runs UNION ALL SELECT event FROM event_logs"))
    assert not list(Path(".dagster").rglob("*.db"))
