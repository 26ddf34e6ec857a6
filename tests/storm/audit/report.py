"""The audit's counters and findings."""

from collections import Counter, defaultdict

LOST, DUPLICATED, CHANGED = "lost", "duplicated", "changed"
OUT_OF_ORDER, INCONSISTENT, OTHER = "out of order", "inconsistent", "other"
KINDS = LOST, DUPLICATED, CHANGED, OUT_OF_ORDER, INCONSISTENT, OTHER
_MAX_EXAMPLES = 3


class Report:
    def __init__(self):
        self.counters = Counter()
        self.findings = Counter()
        """Finding counts, keyed by (kind, problem)."""
        self._examples = defaultdict(list)

    def add_finding(self, kind, problem, example):
        self.findings[kind, problem] += 1
        if self.findings[kind, problem] <= _MAX_EXAMPLES:
            self._examples[kind, problem].append(example)

    def get_problems(self, kind):
        return {problem for finding_kind, problem in self.findings if finding_kind == kind}

    def count_findings(self, kind):
        return sum(self.findings[kind, problem] for problem in self.get_problems(kind))

    def format_details(self):
        for (kind, problem), count in self.findings.items():
            yield f"{kind}: {count:,} times, {problem}"
            yield from (f"    {example}" for example in self._examples[kind, problem])

    def format_totals(self):
        return ", ".join(f"{self.count_findings(kind):,} {kind}" for kind in KINDS)
