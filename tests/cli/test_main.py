import pytest


@pytest.mark.parametrize("words", [["--debug", "status", "nowhere"], ["status", "nowhere", "--debug"]])
def test_an_error_has_a_traceback_only_under_debug(words, mtk):
    plain, debugged = mtk("status", "nowhere"), mtk(*words)

    assert plain.err.count("\n") == 1
    assert debugged.err.startswith("Traceback")
    assert (debugged.code, debugged.err.endswith(plain.err)) == (2, True)
