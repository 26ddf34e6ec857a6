"""A blocking client for the API's server-sent events."""

import json
from contextlib import contextmanager
from operator import itemgetter

from orderlane.streams.consumer.handlers import is_selected


class EventReader:
    def __init__(self, response):
        self.last_id = None
        self._lines = response.iter_lines()

    def read_block(self):
        """Returns the fields of the next complete block, or None at the end of the stream."""
        fields = {}
        for line in self._lines:
            if not line:
                self.last_id = fields["id"]
                return fields
            name, _, value = line.partition(": ")
            fields[name] = value
        return None

    def iterate_events(self):
        """Yields the outcome of each event, until the stream ends."""
        for block in iter(self.read_block, None):
            if "data" in block:
                assert "event" not in block, block
                yield json.loads(block["data"])

    def read_events(self, count):
        events = self.iterate_events()
        return [next(events) for _ in range(count)]

    def read_operation_ids(self, count):
        return [event["operation_id"] for event in self.read_events(count)]


@contextmanager
def open_event_stream(api, last_id=None, token=None, **parameters):
    """Yields a reader that has received the stream's first id."""
    headers = {"Authorization": f"Bearer {token or api.create_token()}"}
    headers |= {"Last-Event-ID": last_id} if last_id else {}
    with api.http.stream("GET", "/v1/events", params=parameters, headers=headers) as response:
        assert response.status_code == 200, response.read()
        reader = EventReader(response)
        if preamble := reader.read_block():
            assert preamble.keys() == {"retry", "id"}
        yield reader


def fetch_event_id(api, **parameters):
    """Returns the id from which a stream gets every later event."""
    with open_event_stream(api, **parameters) as reader:
        return reader.last_id


def fetch_resume_status(api, last_id, **parameters):
    headers = {"Authorization": f"Bearer {api.create_token()}", "Last-Event-ID": last_id}
    with api.http.stream("GET", "/v1/events", params=parameters, headers=headers) as response:
        return response.status_code


def read_applied_keys(ns):
    """Returns the keys of the outcomes that an unfiltered stream must have, by partition."""
    outcomes = [outcome for outcome in ns.read_outcomes() if is_selected(outcome, ["applied"])]
    return [(outcome.partition, outcome.sequence, outcome.operation_id) for outcome in outcomes]


def get_event_keys(events):
    """Groups the keys by partition, and keeps the order of arrival within each partition."""
    return sorted(
        map(itemgetter("partition", "sequence", "operation_id"), events), key=itemgetter(0)
    )
