"""The exceptions that users are meant to read."""


class ToolkitError(Exception):
    """A problem the user can fix. The command line prints it as a sentence, with no traceback."""


class WriteError(ToolkitError):
    """A file could not be written. Its cause is the system's error."""


class Interrupted(KeyboardInterrupt):
    """A run stopped by a signal, after saving its work."""

    def __init__(self, signal: int, step: int) -> None:
        super().__init__(f"Stopped and saved at step {step}; repeat the command to resume.")
        self.signal = signal


def first_line(error: BaseException) -> str:
    """Shorten a library's error for use inside one of our sentences."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
