"""What the scheduler looks for in a graph."""

from gpulease._model.request import Request


class Leased:
    """Something that runs only under a lease. Its members are private, because users hold such objects."""

    _request: Request
    _is_command = False

    def _function_id(self) -> str:
        """The same for all that run the same function."""
        raise NotImplementedError
