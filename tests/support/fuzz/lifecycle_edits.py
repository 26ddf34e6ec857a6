"""Makes well-typed random edits to a lifecycle, so that many results reach the path checks."""

from orderlane.schemas.lifecycle.effects import DELIVERY_STAGES, EFFECTS

_STAGES = ("none", *DELIVERY_STAGES)
_GUARDS = ("goods >= 1000", "goods < 1000", "ready_at > now", "attributes.a == '%%;\"'", "good")


def edit_lifecycle(document, random):
    """Applies 1 to 3 edits to `document`, a parsed TOML file, and returns `document`."""
    for _ in range(random.randint(1, 3)):
        random.choice((_add_edge, _add_edge, _edit_edge, _edit_state, _add_timeout))(
            document, random
        )
    return document


def _choose_subset(random, values, max_count=3):
    return random.sample(list(values), min(len(values), random.randint(1, max_count)))


def _add_edge(document, random):
    states = document["states"]
    active_states = [name for name, state in states.items() if not state.get("terminal")]
    edge = {
        "from": _choose_subset(random, active_states),
        "effects": _choose_subset(random, EFFECTS, 2),
    }
    if random.random() < 0.3:
        edge["to"] = random.choice(list(states))
    if random.random() < 0.4:
        edge["delivery"] = _choose_subset(random, _STAGES)
    document["edges"][f"X-{len(document['edges'])}"] = edge


def _edit_edge(document, random):
    edge = random.choice(list(document["edges"].values()))
    sources = _choose_subset(random, edge.get("from", ()), 2)
    edge |= random.choice(
        (
            {"stay_in": sources},
            {"delivery": _choose_subset(random, _STAGES, 6)},
            {"when": random.choice(_GUARDS), "message": "The guard is false."},
            {"actors": ["courier"], "actors_from": sources, "actor_attributes": ["a"]},
            {"description": "An edge."},
        )
    )
    if random.random() < 0.1:
        edge.pop("to", None)


def _edit_state(document, random):
    name, state = random.choice(list(document["states"].items()))
    edges = [key for key, edge in document["edges"].items() if name in edge.get("from", ())]
    edge = random.choice(edges or list(document["edges"]))
    state |= random.choice(
        (
            {"cleanup": edge},
            {"timeout": {"edge": edge, "seconds": 60}},
            {"allocate": True, "ready": random.random() < 0.5},
            {"overdue_seconds": random.choice((0, 60, 60))},
        )
    )


def _add_timeout(document, random):
    timeout = {"edge": random.choice(list(document["edges"])), "seconds": 60}
    document.setdefault("delivery_timeouts", {})[random.choice(_STAGES)] = timeout
