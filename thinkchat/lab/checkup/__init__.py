"""`doctor --live`: what really works with one model or server, judged from its replies."""
