"""Named points at which tests inject a fault, such as a crash between COMMIT and publishing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class FaultPoint[**Context]:
    """A fault injection point. `trigger` does nothing unless a test has injected a hook."""

    def __init__(self) -> None:
        self._hooks: tuple[Callable[Context, object], ...] = ()

    def trigger(self, *arguments: Context.args, **keywords: Context.kwargs) -> None:
        """Calls each injected hook, which may raise, block or signal the process."""
        for hook in self._hooks:
            hook(*arguments, **keywords)

    @contextmanager
    def inject(self, hook: Callable[Context, object]) -> Iterator[None]:
        """Installs `hook`, for all threads, until the context exits."""
        self._hooks += (hook,)
        try:
            yield
        finally:
            self._hooks = tuple(entry for entry in self._hooks if entry is not hook)
