"""Whether a model means a marker, or only talks about it."""

_QUOTES = ("`", '"', "'")
_SENTENCE_ENDS = (".", "!", "?")


def _in_code(before: str) -> bool:
    return before.count("`") % 2 == 1


def _in_sentence(before: str) -> bool:
    line = before.rpartition("\n")[2]
    return line.endswith(" ") and bool(line.strip()) and not line.rstrip().endswith(_SENTENCE_ENDS)


def followers(before: str, in_prose: bool) -> str:
    """The characters that, coming next, would show a marker that is due to be quoted after all.

    A miss here lets a reply run on, so only inline code counts, unless `in_prose` is given.
    """
    if not in_prose:
        return "`" * (before.endswith("`") and not before.endswith("```") and _in_code(before))
    closing_quote = before[-1:] * before.endswith(_QUOTES)
    return closing_quote + "` \n" * _in_code(before) + " .,;:)" * _in_sentence(before)


def is_subject(following: str) -> bool:
    """Whether what follows a marker goes on as a sentence, as in "<think> is the tag"."""
    return following.startswith((",", ".", ")")) or (
        following[:1] == " " and following[1:2].islower()
    )


def introduces(before: str, opening: str) -> bool:
    """Whether the text leads up to a mention of a closing marker, where none is due."""
    announced = before.rstrip().endswith(":") or bool(opening and opening in before)
    return announced or before.endswith((*_QUOTES, "(")) or _in_code(before) or _in_sentence(before)
