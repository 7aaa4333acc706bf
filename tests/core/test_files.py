import pytest

from mtk_assets.core.files import decode_text
from mtk_assets.errors import InputError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_text_with_a_byte_order_mark_is_read(encoding):
    assert decode_text("\ufeffdéjà\r\n𠮷\rb\n".encode(encoding), "a.srt") == "déjà\n𠮷\nb\n"


def test_a_legacy_code_page_is_not_guessed():
    with pytest.raises(InputError, match=r"a\.srt: is not UTF-8 text"):
        decode_text("déjà prêt".encode("cp1252"), "a.srt")
