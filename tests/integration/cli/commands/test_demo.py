import pytest

from orderlane import streams
from orderlane.cli.commands.demo import demo
from orderlane.compose.stack import LocalStack


@pytest.mark.slow
def test_the_demo_stops_only_the_servers_that_it_started(tmp_path, monkeypatch):
    def interrupt_init(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(streams, "init", interrupt_init)
    stack = LocalStack(tmp_path / "home")
    try:
        stack.postgres.start()
        postgres_pid = stack.postgres.pid

        with pytest.raises(KeyboardInterrupt):
            demo(stack.home)

        assert (stack.postgres.pid, stack.kafka.pid) == (postgres_pid, None)
    finally:
        stack.down()
