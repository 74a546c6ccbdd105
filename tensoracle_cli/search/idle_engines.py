"""Engines that stay on the GPU between a search's uses of them, since loading one takes seconds."""

from collections.abc import Hashable

from tensoracle_cli.evaluation.timing import Timer


class IdleEngines:
    def __init__(self, most_bytes: int) -> None:
        """Past `most_bytes` of the GPU's memory, those that were used longest ago are closed."""
        self._most_bytes = most_bytes
        self._timers: dict[Hashable, Timer] = {}

    def take(self, owner: Hashable) -> Timer | None:
        return self._timers.pop(owner, None)

    def keep(self, owner: Hashable, timer: Timer) -> None:
        self._timers[owner] = timer
        if timer.runner.device_bytes() > self._most_bytes:  # It is not worth closing the others for.
            self._close(owner)
        while sum(each.runner.device_bytes() for each in self._timers.values()) > self._most_bytes:
            self._close(next(iter(self._timers)))

    def close(self) -> None:
        for owner in list(self._timers):
            self._close(owner)

    def _close(self, owner: Hashable) -> None:
        self._timers.pop(owner).runner.close()
