import json
import threading
import traceback
from http.server import BaseHTTPRequestHandler, HTTPServer

import dagster as dg
import pytest

from mtk_schedules import webhook_sensors

SECRET = "s3cr3t" + "-token"


@pytest.fixture
def hook(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(server.status)
            self.end_headers()

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.status = [], 200
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("MTK_WEBHOOK_URL", f"http://127.0.0.1:{server.server_port}/{SECRET}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def run_and_report(crashes=False, passes=True):
    @dg.asset(check_specs=[dg.AssetCheckSpec("sound", asset="table")])
    def table() -> dg.MaterializeResult:
        if crashes:
            raise dg.Failure("a.wav: is empty.")
        return dg.MaterializeResult(check_results=[dg.AssetCheckResult(passed=passes, description="3 rejects.")])

    with dg.DagsterInstance.ephemeral() as instance:
        result = dg.materialize([table], instance=instance, raise_on_error=False)
        (sensor,) = [s for s in webhook_sensors() if s.name.endswith("runs" if crashes else "checks")]
        run, event = instance.get_run_by_id(result.run_id), result.all_events[-1]
        sensor(dg.build_run_status_sensor_context(sensor.name, event, instance, run))


def test_a_failed_run_or_check_is_posted_and_a_good_run_is_not(hook):
    run_and_report()
    run_and_report(passes=False)
    run_and_report(crashes=True)

    check, crash = hook.posts
    assert (check["status"], check["faults"]) == ("SUCCESS", ["table failed sound: 3 rejects."])
    assert crash["status"] == "FAILURE"
    assert crash["text"].endswith("table: a.wav: is empty.")


@pytest.mark.parametrize("malformed", [False, True])
def test_a_call_that_fails_does_not_give_the_url_away(malformed, hook, monkeypatch):
    hook.status = 500
    if malformed:
        monkeypatch.setenv("MTK_WEBHOOK_URL", SECRET)

    with pytest.raises(dg.Failure, match="could not be called") as raised:
        run_and_report(crashes=True)

    assert SECRET not in "".join(traceback.format_exception(raised.value))
    assert raised.value.__context__ is None


def test_there_is_no_sensor_without_a_url():
    assert webhook_sensors() == []
