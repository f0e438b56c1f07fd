"""The one exception that the command line prints without a traceback."""


class UserError(Exception):
    """A mistake or a failure that the user can act on, worded as one line."""
