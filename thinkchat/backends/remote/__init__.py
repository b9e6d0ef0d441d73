"""Models behind a server. Nothing is imported here, so the command line starts fast."""

ROUTES = ("auto", "raw", "chat")
