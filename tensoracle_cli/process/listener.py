"""How work tells whoever started it of things worth knowing, without printing."""


class Listener:
    """Receives notes and warnings. The base class drops them."""

    def note(self, text: str) -> None:
        """Say something worth knowing, such as that the work waits for another process."""

    def warn(self, text: str) -> None:
        """Say something that may make a result differ from what the user expects."""

    def debug(self, text: str) -> None:
        """Say something that only --debug shows."""
