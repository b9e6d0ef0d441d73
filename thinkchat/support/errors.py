"""The one exception that is meant for the user's eyes."""


class ThinkchatError(Exception):
    """A failure whose message names the cause and, where there is one, the remedy."""


class Unsupported(ThinkchatError):
    """The request asks for what this model or server cannot do."""


class Shown(ThinkchatError):
    """The screen says this already, where the user can mend it."""


class Overflow(ThinkchatError):
    """The prompt does not fit in the context."""
