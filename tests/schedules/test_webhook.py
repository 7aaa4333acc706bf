import json
import threading
import traceback
from http.server import BaseHTTPRequestHandler, HTTPServer

import dagster as dg
import pytest

from mtk_schedules.webhook import webhook_sensors

SECRET = "s3cr3t" + "-token"


@pytest.fixture
def hook(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            server.agent = self.headers["User-Agent"]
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


def run_and_report(crashes=False, passes=True, cause="a.wav: is empty."):
    @dg.asset(check_specs=[dg.AssetCheckSpec("sound", asset="table")])
    def table() -> dg.MaterializeResult:
        if crashes:
            raise dg.Failure(cause)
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


@pytest.mark.parametrize(("divisor", "cause"), [(0, "ZeroDivisionError"), (1, "A failed check stopped the run.")])
def test_no_traceback_is_posted(divisor, cause, hook):
    @dg.asset(check_specs=[dg.AssetCheckSpec("sound", asset="table", blocking=True)])
    def table() -> dg.MaterializeResult:
        return dg.MaterializeResult(check_results=[dg.AssetCheckResult(passed=1 / divisor < 1)])

    with dg.DagsterInstance.ephemeral() as instance:
        result = dg.materialize([table], instance=instance, raise_on_error=False)
        sensor, run = webhook_sensors()[0], instance.get_run_by_id(result.run_id)
        sensor(dg.build_run_status_sensor_context(sensor.name, result.all_events[-1], instance, run))

    (post,) = hook.posts
    assert cause in post["faults"][-1]
    assert ".py" not in post["text"]


@pytest.mark.parametrize(("failing", "faults"), [("theirs", []), ("table", [["table: it broke."]])])
def test_in_a_users_project_only_mtks_own_steps_are_reported(failing, faults, hook):
    def asset(name):
        def run():
            if name == failing:
                raise dg.Failure("it broke.")

        return dg.asset(run, name=name)

    assets = [asset("table"), asset("theirs")]
    with dg.DagsterInstance.ephemeral() as instance:
        result = dg.materialize(assets, instance=instance, raise_on_error=False)
        sensor, run = webhook_sensors("mtk_", assets[:1])[0], instance.get_run_by_id(result.run_id)
        sensor(dg.build_run_status_sensor_context(sensor.name, result.all_events[-1], instance, run))

    assert [post["faults"] for post in hook.posts] == faults


@pytest.fixture
def post_to(hook, monkeypatch):
    def post(path, cause):
        monkeypatch.setenv("MTK_WEBHOOK_URL", f"http://127.0.0.1:{hook.server_port}{path}")
        run_and_report(crashes=True, cause=cause)
        return hook.posts[-1]

    return post


@pytest.mark.parametrize("path", ["/api/webhooks/{}/token", "/api/v10/webhooks/{}/token?thread_id=5"])
def test_discord_gets_a_message_that_fits_and_mentions_nobody(path, post_to, hook):
    posted = post_to(path.format("1" * 18), "```@everyone.wav: is empty. " + "\N{MUSICAL NOTE}" * 3000)

    _, text, _ = posted["content"].split("```")
    assert "@everyone.wav: is empty." in text
    assert 1500 < len(posted["content"].encode("utf-16-le")) / 2 <= 2000
    assert posted["allowed_mentions"] == {"parse": []}
    assert "urllib" not in hook.agent


@pytest.mark.parametrize("prefix", ["", "/powerautomate/automations/direct"])
def test_teams_gets_a_card_of_plain_text(prefix, post_to):
    posted = post_to(f"{prefix}/workflows/abc/triggers/manual/paths/invoke?api-version=1", "_a_.wav: is empty.")

    (attachment,) = posted["attachments"]
    assert (posted["type"], attachment["contentType"]) == ("message", "application/vnd.microsoft.card.adaptive")
    assert attachment["content"]["body"][0]["inlines"] == [{"type": "TextRun", "text": posted["text"]}]
    assert posted["faults"] == ["table: _a_.wav: is empty."]


def test_only_slack_gets_its_control_characters_escaped(post_to):
    slack = post_to("/services/T01/B02/token", "<!here> R&D.wav")
    assert slack["text"].endswith("&lt;!here&gt; R&amp;D.wav")
    assert slack["mrkdwn"] is False  # or _a_.wav would lose its underscores
    assert post_to("/api/webhooks/7/mine", "<!here> R&D.wav")["text"].endswith("<!here> R&D.wav")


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
