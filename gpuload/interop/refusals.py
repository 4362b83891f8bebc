"""How an adapter says that it leaves something as it is."""


class Unsupported(Exception):
    """Something cannot be taken over faithfully. The message tells the user why."""


class Uncacheable(Unsupported):
    """A dataset that gpuload knows, and that cache=True would not help with."""
