"""The one exception that stands for a user's mistake rather than ours."""


class SccnfError(Exception):
    """Bad input. The message names the place and the cause, and is fit to print as it is."""

    def report(self) -> str:
        """The message as the command line shows it."""
        return f"error: {self}"


class SccnfWarning(UserWarning):
    """Something about the model or the data that the user should know, though the results stand."""
