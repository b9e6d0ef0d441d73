"""The one exception that is meant for the user's eyes."""


class ThinkchatError(Exception):
    """A failure whose message names the cause and, where there is one, the remedy."""
