"""The one exception that the command line prints without a traceback."""

import os
import re


class UserError(Exception):
    """A mistake or a failure that the user can act on, worded as one line."""


def first_line(error: BaseException) -> str:
    """A library's message in short. TensorStore's bury the cause under paths and source lines."""
    if code := re.search(r"os_error_code='(\d+)'", str(error)):
        return os.strerror(int(code[1]))
    return str(error).partition("\n")[0].partition(" [source locations")[0]
