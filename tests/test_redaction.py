import json
import logging
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from mtk_assets.redaction import printable, redacted
from tests.support.rounding import make_table


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://me:p@ss#1@host/a.wav", "https://host/a.wav"),
        ("https://ghp_token@host/a@2.wav", "https://host/a@2.wav"),
        ("simplecache::sftp://me:pw@host/a.wav", "simplecache::sftp://me@host/a.wav"),
        ("https://h/my key?X-Amz-Date=1&versionId=7&X-Amz-Signature=a%2Fb", "https://h/my key?versionId=7"),
        ("https://h/a?AWSAccessKeyId=A&Signature=b/c+d=&Expires=1", "https://h/a"),
        ("https://h/a.wav?Policy=p&Key-Pair-Id=K&Signature=s#t=1,2", "https://h/a.wav#t=1,2"),
        ("https://h/a.wav?sv=2024&sp=r&st=1&se=2&sr=b&skoid=3&sig=x&snapshot=4", "https://h/a.wav?snapshot=4"),
        ("https://h/a.wav?alt=media&token=x", "https://h/a.wav?alt=media"),
        ("https://h/get.php?id=1&api_key=x", "https://h/get.php?id=1&api_key=~2d711642b726b044"),
        ("https://h/a.wav?w=640&s=hunter2", "https://h/a.wav?w=640&s=~f52fbd32b2b3b86f"),
        ("https://h/get?file=talk.wav&PHPSESSID=x&pw=x", "https://h/get?file=talk.wav&PHPSESSID=~2d711642b726b044"),
        ("403, url='https://h/a.wav?sig=x' and ftp://a:b@c", "403, url='https://h/a.wav' and ftp://a@c"),
    ],
)
def test_a_url_loses_its_credentials_and_keeps_what_names_the_file(url, expected):
    assert redacted(url) == redacted(expected) == expected


@pytest.mark.parametrize(
    "text", ["https://youtube.com/watch?v=1&st=2&author=me@x", "hf://datasets/a/b@main/?.tar", "/in/a?token=1.wav"]
)
def test_what_holds_no_credentials_is_unchanged(text):
    assert redacted(text) == text


@given(st.from_regex("[a-z_]{0,8}", fullmatch=True), st.from_regex("[A-Za-z0-9%_-]{16,40}", fullmatch=True))
@example("hm", "SECRET")
@example("", "0123456789abcdef")
@example("url", "https%3A%2F%2Fother%2Fa.wav%3Fsig%3DSECRET")
def test_a_signature_is_not_kept_under_an_unknown_name_and_still_tells_files_apart(name, secret):
    url = "https://host/download?" + (f"x{name}_=" if name else "")
    stored = redacted(url + secret)

    assert secret not in stored
    assert redacted(stored) == stored
    assert stored != redacted(url + secret + "2") or "?" not in stored


@given(st.lists(st.lists(st.sampled_from([*'/?&=@:"\\ é\n\x9b', "https://", "a.wav", "sig", "key"])).map("".join)))
def test_json_is_still_json(texts):
    assert len(json.loads(printable(json.dumps(texts, ensure_ascii=False)))) == len(texts)


def test_escape_codes_in_a_name_reach_no_log_result_or_error(mtk, caplog):
    name = "a\x1b]0;title\x07\x9b2J\rb"
    logging.getLogger("mtk_assets.tables").warning("%s is rejected", name)
    shown = [
        caplog.records[0].getMessage(),
        mtk("status", name).err,
        mtk("status", make_table(name, {"a.wav": [1]})).out,
    ]

    assert Path(name).is_dir()
    for text in shown:
        assert r"a\u001b]0;title\u0007\u009b2J\u000db" in text
        assert not set(text) & set("\x1b\x07\x9b\r")
