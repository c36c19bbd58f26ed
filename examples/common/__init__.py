"""What the examples share: the command line, the training loop, table reading and reports."""


class InputError(ValueError):
    """A problem with the user's files or options, shown without a traceback."""
