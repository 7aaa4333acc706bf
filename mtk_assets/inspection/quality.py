"""The spread of an audio table's measured columns, the sources that are likely bad, and a filter that drops them."""

from itertools import chain, zip_longest
from typing import Any, NamedTuple

from mtk_assets.sources.source import MEASURED
from mtk_assets.tables.format import Manifest
from mtk_assets.tables.table import Table, database

QUANTILES = {"Least": 0, "5%": 0.05, "Median": 0.5, "95%": 0.95, "Most": 1}
LISTED = 20  # suspects
SILENT_DB = -60
CLIPPED_SHARE = 0.01
# A text is suspect at a third of the pace of the lower quartile, or twice that of the upper. So the limits follow the
# corpus's script: Chinese has a third as many characters a second as English.
SLOWER, FASTER = 3, 2
SHORT_SECONDS = 2  # a clip this short may rightly hold one word


class Rule(NamedTuple):
    reason: str
    condition: str  # SQL, with each measured column's name in braces
    worst_first: str  # the order of its sources, in SQL


class Finding(NamedTuple):
    reason: str
    condition: str  # as --where takes it
    sources: int


class Suspect(NamedTuple):
    name: str
    reason: str
    measured: dict[str, float | None]


class Quality:
    """It is empty for a table with no measurements."""

    def __init__(self, table: Table, manifest: Manifest) -> None:
        self.spread: dict[str, list[float]] = {}  # each column's QUANTILES
        self.findings: list[Finding] = []
        self.suspects: list[Suspect] = []  # the worst for each reason, then the second worst, and so on
        self.count = 0  # of the sources that any rule finds
        with database() as connection:
            scanned = table.scan_sources(connection, manifest, ["source", "columns", *MEASURED])
            self._sources = scanned.filter("seconds IS NOT NULL")
            for name in MEASURED:
                if quantiles := self._one(f"quantile_disc({name}, {list(QUANTILES.values())})"):
                    self.spread[name] = quantiles
            self._apply(self._rules())

    @property
    def where(self) -> str:
        """It keeps a source whose columns are null, such as one with no text."""
        return f"({' OR '.join(finding.condition for finding in self.findings)}) IS NOT TRUE"

    def _rules(self) -> list[Rule]:
        rules = [
            Rule("silent", f"{{rms_db}} < {SILENT_DB}", "rms_db"),
            Rule("clipped", f"{{clipped_share}} > {CLIPPED_SHARE}", "clipped_share DESC"),
        ]
        if quartiles := self._one("quantile_cont(chars_per_second, [0.25, 0.75])"):
            slow = f"{{chars_per_second}} < {quartiles[0] / SLOWER:.1f} AND {{seconds}} > {SHORT_SECONDS}"
            fast = f"{{chars_per_second}} > {quartiles[1] * FASTER + 0.05:.1f}"
            rules += [
                Rule("too little text", slow, "chars_per_second"),
                Rule("too much text", fast, "chars_per_second DESC"),
            ]
        return rules

    def _apply(self, rules: list[Rule]) -> None:
        plain, in_filters = {name: name for name in MEASURED}, {name: self._name_in_filters(name) for name in MEASURED}
        conditions, worst = [rule.condition.format_map(plain) for rule in rules], []
        for rule, condition in zip(rules, conditions, strict=True):
            if count := self._one(f"count_if({condition})"):
                self.findings.append(Finding(rule.reason, rule.condition.format_map(in_filters), count))
                found = self._sources.filter(condition).order(f"{rule.worst_first}, source").limit(LISTED)
                rows = found.select("source", *MEASURED).fetchall()
                worst.append([Suspect(name, rule.reason, dict(zip(MEASURED, own, strict=True))) for name, *own in rows])
        by_name: dict[str, Suspect] = {}
        for suspect in filter(None, chain(*zip_longest(*worst))):
            by_name.setdefault(suspect.name, suspect)
        self.suspects = list(by_name.values())[:LISTED]
        self.count = self._one(f"count_if({' OR '.join(conditions)})") or 0

    def _name_in_filters(self, name: str) -> str:
        """The corpus's own column of that name would win. The longer name works either way."""
        is_taken = self._one(f"""bool_or(contains(lower(columns), '"{name}":'))""")
        return f"measured_{name}" if is_taken else name

    def _one(self, aggregate: str) -> Any:
        return self._sources.aggregate(aggregate).fetchall()[0][0]
