"""Read the report of `mtk doctor`."""

import re


def facts(result):
    return dict(re.findall(r"^  (\S.*?)  +(.*)", result.out, re.MULTILINE))
