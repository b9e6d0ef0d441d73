from thinkchat.core.messages import Message
from thinkchat.core.node import Node


def plain_node(role, content, reasoning="", reply=None, **place):
    """A stored message that was all written by its own side."""
    parts = Message.plain("assistant" if reasoning else role, content, reasoning).parts
    return Node(role, parts, reply, **place)
