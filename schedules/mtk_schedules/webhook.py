"""Tell a webhook about a run that failed, or that failed a check.

The URL is a secret. Dagster stores resource fields and the text of exceptions, so it goes in neither.
"""

import html
import json
import os
import re
import urllib.request
from collections.abc import Sequence
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit

import dagster as dg

from mtk_resources.dagster_internals import read_run_log

WEBHOOK_VARIABLE = "MTK_WEBHOOK_URL"
CHAT_LENGTH = 1900  # Discord refuses a message of over 2,000 characters


def webhook_sensors(
    namespace: str = "", assets: Sequence[dg.AssetsDefinition] | None = None
) -> list[dg.SensorDefinition]:
    """They report only on `assets`, or by default on every run of the code location."""
    if not os.environ.get(WEBHOOK_VARIABLE):
        return []

    def report(context: dg.RunStatusSensorContext) -> None:
        _report(context, None if assets is None else {asset.op.name for asset in assets})

    # A check that blocks nothing leaves its run a success.
    watched = {"report_failed_runs": dg.DagsterRunStatus.FAILURE, "report_failed_checks": dg.DagsterRunStatus.SUCCESS}
    return [
        dg.run_status_sensor(
            name=namespace + name,
            description=f"Posts failures to the URL in {WEBHOOK_VARIABLE}.",
            run_status=status,
            default_status=dg.DefaultSensorStatus.RUNNING,
        )(report)
        for name, status in watched.items()
    ]


def _report(context: dg.RunStatusSensorContext, steps: set[str] | None) -> None:
    def is_ours(step: str) -> bool:
        return steps is None or step in steps

    run = context.dagster_run
    log = read_run_log(context.instance, run.run_id)
    faults = [
        f"{check.asset_key.to_user_string()} failed {check.check_name}: {check.description or 'see the run.'}"
        for step, check in log.failed_checks
        if is_ours(step)
    ]
    faults += [f"{failed.step}: {failed.message}" for failed in log.failed_steps if is_ours(failed.step)]
    unexplained = run.is_failure and not log.failed_steps  # as when it was killed
    if faults or (unexplained and (steps is None or steps & log.planned_steps)):
        text = f"mtk run {run.run_id} of {run.job_name}: {' '.join(faults) or 'it failed.'}"
        _post({"text": text, "run_id": run.run_id, "job": run.job_name, "status": run.status.value, "faults": faults})


def _payload(path: str, report: dict[str, Any]) -> dict[str, Any]:
    """What the service with this URL path takes. A file's name in the text must not become markup or a mention."""
    # Cut in UTF-16, where an emoji is two characters, so that it fits however the service counts.
    text = report["text"].encode("utf-16-le", "replace")[: 2 * CHAT_LENGTH].decode("utf-16-le", "ignore")
    text += "…" * (len(text) < len(report["text"]))
    if re.fullmatch(r"/api(/v[0-9]+)?/webhooks/[0-9]{16,}/[^/]+/?", path):  # Discord
        return {"content": "```\n" + text.replace("`", "'") + "\n```", "allowed_mentions": {"parse": []}}
    if "/triggers/manual/paths/invoke" in path:  # a Teams workflow. Any other flow may still read the report's fields.
        body = [{"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": text}]}]  # TextBlock reads Markdown
        card = {"type": "AdaptiveCard", "version": "1.2", "body": body}
        attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "contentUrl": None, "content": card}
        return report | {"type": "message", "attachments": [attachment]}
    if re.match(r"/services/T\w+/B\w+/", path):  # Slack
        return report | {"text": html.escape(report["text"], quote=False), "mrkdwn": False}
    return report


def _post(report: dict[str, Any]) -> None:
    try:
        url = os.environ[WEBHOOK_VARIABLE].strip()
        headers = {"Content-Type": "application/json", "User-Agent": "mtk"}  # Discord refuses urllib's own agent
        request = urllib.request.Request(url, json.dumps(_payload(urlsplit(url).path, report)).encode(), headers)
        urllib.request.urlopen(request, timeout=20).close()
        return
    except Exception as error:
        cause = f"HTTP {error.code}" if isinstance(error, HTTPError) else type(error).__name__
    # Raised out here, so that the first exception, which may quote the URL, is not kept as its context.
    raise dg.Failure(f"The webhook in {WEBHOOK_VARIABLE} could not be called ({cause}).")
