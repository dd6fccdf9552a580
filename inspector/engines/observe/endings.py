"""What is raised inside a script to end it. As with Ctrl-C, `except Exception` lets both pass."""


class Stopped(BaseException):
    """Enough steps have been watched."""


class Terminated(BaseException):
    """The process got SIGTERM."""
