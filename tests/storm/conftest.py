"""Runs the storm's client, subscriber and auditor in the test process, on one broker."""

import itertools

import pytest

from orderlane.streams import Client
from tests.storm.audit import run_audit
from tests.storm.client import Submitter
from tests.storm.subscriber import create_recording_handler
from tests.support.subscribers import consume_all_outcomes


class AuditHarness:
    def __init__(self, ns, directory):
        self.ns, self.directory = ns, directory
        self._incarnations, self._groups = itertools.count(), set()

    def submit_and_process(self, decisions, wait=True):
        """Submits and processes `decisions`. If `wait`, the client also journals each outcome."""
        with Client(self.ns.settings, home=self.directory) as client:
            submitter = Submitter(client, self.directory, f"client.{next(self._incarnations)}")
            submissions = submitter.submit_decisions(decisions)
            assert client.flush() == 0
            if not wait:
                self.ns.process()
                return
            with self.ns.run_worker_thread():
                submitter.journal_outcomes(submissions)
                self.ns.wait_until_idle()

    def run_subscriber(self):
        self._groups.add("g")
        consume_all_outcomes(
            self.ns, handler=create_recording_handler(self.directory, "g", "member")
        )

    def run_audit(self):
        settings = self.ns.settings
        return run_audit(
            settings.kafka, settings.database, self.ns.name, self.directory, self._groups
        )


@pytest.fixture
def harness(ns, tmp_path):
    return AuditHarness(ns, tmp_path)
