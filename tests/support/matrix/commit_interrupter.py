"""Disconnects the transactions that store the facts of selected operations."""

import dataclasses

from tests.support.proxy import DatabaseProxy


class FactCommitInterrupter(DatabaseProxy):
    def __init__(self, ns):
        self.remaining_ids = set()
        """The selected operation ids that no interrupted transaction has contained yet."""
        self.published_early = set()
        """The ids whose final outcome was published while their COMMIT was delayed."""
        self._ns, self._commit_phase = ns, None
        super().__init__(ns.settings.database)
        self.settings = dataclasses.replace(ns.settings, database=self.url)

    def interrupt_commits(self, commit_phase, operation_ids):
        """Interrupts each operation once, however the worker batches them into transactions."""
        self._commit_phase, self.remaining_ids = commit_phase, set(operation_ids)

    def _pop_due_disconnect(self, data):
        matched_ids = {
            operation_id for operation_id in self.remaining_ids if operation_id.encode() in data
        }
        if not matched_ids or b"COPY fact_rows" not in data:
            return None
        self.remaining_ids -= matched_ids
        self.published_early |= matched_ids & {
            outcome.operation_id
            for outcome in self._ns.read_outcomes()
            if outcome.status != "parked"
        }
        return self._commit_phase
