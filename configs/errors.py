"""The ways in which a command ends early, each with its exit status."""


class Failure(Exception):
    """Something went wrong that the message fully explains, so no traceback is shown."""

    status = 1


class UserError(Failure):
    """The user's mistake. The message names the file or key, and the fix."""

    status = 2


class Diverged(Failure):
    """The loss blew up. Starting the same run again would only repeat that."""

    status = 3


class Interrupted(Failure):
    """A signal stopped the run after it saved. Starting it again carries on."""

    status = 75
