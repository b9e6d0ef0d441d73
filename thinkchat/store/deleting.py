"""Deleting messages so that it can be undone, and erasing what deletions leave in the files.

A template may respell a message, so searching for its text would not be safe. What is cut is all
that lies between the messages that stay, each taken at the farthest place where it could stand.

A deleted message leaves the tables at once, with every copy that later turns kept of it: its undo
is in the window's memory. A deleted conversation is only hidden while its window lives.
"""

import contextlib
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from thinkchat.core.node import Node
from thinkchat.core.reply import SentPrompt
from thinkchat.store.conversations import Store
from thinkchat.store.prompts import PromptReader
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.records import Record
from thinkchat.support.text import one_line

CUT = "\n[deleted]\n"
_MARKER = r"<[^<>\s]{1,40}>|\[[\w/ ]{1,20}\]"
_ROLE = r"(?i:assistant|model|user|human|system|final|analysis|response|instruction)"
_MARKUP = re.compile(rf"{_MARKER}|{_ROLE}|[\s#:]")
_HEADER_END = re.compile(rf"({_MARKER}|{_ROLE})[\s#:]*\Z")
_UP_TO_ASSISTANT = re.compile(r".*?(assistant|model|response|/INST)", re.IGNORECASE | re.DOTALL)
PROMPT_CHANGED = "Its stored prompt was changed: a message that it held has been deleted."
_FAILED = "This reply failed."
_Tree = dict[int, Node]


def cut(prompt: SentPrompt, start: int, end: int) -> SentPrompt:
    def moved(offset: int) -> int:
        return offset if offset <= start else max(offset, end) - end + start + len(CUT)

    return prompt.replace(
        text=prompt.text[:start] + CUT + prompt.text[end:],
        prefill_start=moved(prompt.prefill_start),
        cached_end=None if prompt.cached_end is None else moved(prompt.cached_end),
    )


def without(
    prompt: SentPrompt, before: Sequence[Node], after: Sequence[Node], deleted: Node
) -> SentPrompt:
    """The prompt without a message, which stood between the messages `before` and `after`."""
    start, end = _between(prompt, before, after)
    between, history = prompt.text[start:end], prompt.text[: prompt.prefill_start]
    texts = [deleted.content.strip(), *(result.content.strip() for result in deleted.results)]
    texts += [call.name for call in deleted.calls]
    if any(text in history and text not in between for text in texts):  # A neighbour is misplaced.
        return cut(prompt, 0, prompt.prefill_start)
    # Templates respell calls and results, so not finding them proves nothing.
    if deleted.calls or deleted.results or (texts[0] and texts[0] in between):
        return cut(prompt, start, end)
    return without_strays(prompt, before, after, system="")


def without_strays(
    prompt: SentPrompt, before: Sequence[Node], after: Sequence[Node], system: str
) -> SentPrompt:
    """Cut what stands between these two runs of messages, if more than the template wrote it."""
    start, end = _between(prompt, before, after)
    between = prompt.text[start:end]
    if start or not after:
        return prompt if _is_markup(between) else cut(prompt, start, end)
    # A template starts with words of its own. A whole turn after them has an assistant's header,
    # like the last one; and a question that got no answer is joined to the next.
    last_header = prompt.text[: prompt.prefill_start].rpartition(after[-1].content.strip() or "\0")[
        2
    ]
    header = match[0] if (match := _UP_TO_ASSISTANT.match(last_header)) else last_header
    between = between.replace(system.strip(), "")
    joined = between.strip() and not _HEADER_END.search(between[-80:])
    return cut(prompt, 0, end) if joined or (header.strip() and header in between) else prompt


def _between(prompt: SentPrompt, before: Sequence[Node], after: Sequence[Node]) -> tuple[int, int]:
    text, start, end = prompt.text, 0, prompt.prefill_start
    for content, _ in _said(before):
        if (found := text.find(content, start, end)) >= 0:
            start = found + len(content)
    for content, reasoning in _said(reversed(after)):
        if (found := text.rfind(content, start, end)) >= 0:
            end = found
            found = text.rfind(reasoning, max(start, end - len(reasoning) - 200), end)
            if reasoning and found >= 0 and _is_markup(text[found + len(reasoning) : end]):
                end = found
    return start, end


def _said(nodes: Iterable[Node]) -> Iterable[tuple[str, str]]:
    """A prompt leaves out a reply with no answer, and holds a repeated question once."""
    said = (node for node in nodes if node.content and not node.content.isspace())
    for (_, content), same in groupby(said, lambda node: (node.role, node.content)):
        yield content.strip(), next(same).reasoning.strip()


def _is_markup(text: str) -> bool:
    return not _MARKUP.sub("", text)


class Pruned(Record, frozen=True):
    """What an undo needs. `moved` are the children of a message that was deleted alone.

    `tree` and `prompts` are the conversation as it was, and `titles` its old and its new title.
    """

    conversation: str
    top: Node
    ids: list[int]
    moved: list[int]
    rows: list[Sequence[Any]]
    tree: _Tree
    prompts: PromptReader
    titles: tuple[str, str]


def prune(store: Store, conversation: str, top: Node, whole_branch: bool) -> Pruned:
    with store.database.writing() as connection:
        tree, branch = _tree(store, conversation), {top.id}
        top, prompts = tree[top.id], store.prompts.copy(conversation)
        for node in tree.values():  # Parents come first.
            if whole_branch and node.parent in branch:
                branch.add(node.id)
        ids = sorted(branch)
        moved = [] if whole_branch else store.children(conversation, top.id)
        query = "SELECT * FROM messages WHERE id = ?"
        rows = [connection.execute(query, (message,)).fetchone() for message in ids]
        store.prompts.drop(conversation, top.id)
        _move(store, moved, top.parent)
        connection.executemany("DELETE FROM messages WHERE id = ?", zip(ids))
        for message in sorted(key for key in tree.keys() - ids if key > top.id):
            node = tree[message]
            prompt = kept = prompts.get(message)
            line = _history(tree, node) if moved and node.role == "assistant" else []
            place = bisect_left(line, top.id, key=lambda above: above.id)
            below = line[place : place + 1] == [top]
            if prompt and below:
                kept = without(prompt, *_sides(line, place, node, 1), top)
            if kept:
                store.prompts.keep(message, kept)
            failed = below and node.reply is not None and node.reply.error is not None
            _clean_record(store, tree, node, ids, kept != prompt or failed)
        title = _title(store, conversation)
        if any(_starts(tree[message].content, title) for message in ids):
            _retitle(store, conversation)
        store.note_residue()
        titles = title, _title(store, conversation)
    return Pruned(conversation, top, ids, moved, rows, tree, prompts, titles)


def restore(store: Store, pruned: Pruned) -> None:
    """Undo a deletion. The ids are still free, as SQLite never gives one out twice."""
    conversation, old = pruned.conversation, pruned.tree
    with store.database.writing() as connection:
        if pruned.top.parent:
            store.message(pruned.top.parent)  # Another window may have deleted it.
        for row in pruned.rows:
            connection.execute(f"INSERT INTO messages VALUES ({','.join('?' * len(row))})", row)
        _move(store, pruned.moved, pruned.top.id)
        tree, prompts = _tree(store, conversation), store.prompts.copy(conversation)
        gone = sorted(old.keys() - tree.keys())  # What another window has deleted since stays so.
        store.prompts.drop(conversation, pruned.top.id)
        for node in (node for node in tree.values() if node.id >= pruned.top.id):
            prompt, was = prompts.get(node.id), old.get(node.id)
            if was and not gone:
                prompt = pruned.prompts.get(node.id)
                if node.reply and was.reply and node.reply != was.reply:
                    since: dict[str, Any] = {"probes": node.reply.probes, "usage": node.reply.usage}
                    since["waiting"] = node.reply.waiting
                    store.update(node.replace(reply=was.reply.replace(**since)))
            elif node.id in pruned.ids:
                if prompt := pruned.prompts.get(node.id):
                    prompt = cut(prompt, 0, prompt.prefill_start)
                _clean_record(store, old, node, gone, bool(prompt))
            if prompt:
                store.prompts.keep(node.id, prompt)
        if _title(store, conversation) == pruned.titles[1]:
            store.change(conversation, title=pruned.titles[0])


def erase_deleted(store: Store, closing: bool = False) -> None:
    """Erase from the files all that no living window can bring back.

    `closing`: this window gives up its undo. What a full disk or a busy store keeps from being
    done is done the next time.
    """
    database = store.database
    with contextlib.suppress(ThinkchatError):
        store.purge(own=closing)
        residue = database.rows("SELECT id, conversation FROM residue")
        for key, conversation in residue:
            if conversation:
                with database.writing() as connection:
                    _clean_after_old_release(store, conversation)
                    connection.execute("UPDATE residue SET conversation = NULL WHERE id = ?", [key])
        if residue:
            # The index only notes a deletion beside the words, until it is merged.
            database.write("INSERT INTO search (search) VALUES ('optimize')")
            if database.shrink():
                database.write("DELETE FROM residue WHERE id <= ?", max(residue)[0])
    with contextlib.suppress(ThinkchatError):
        database.empty_log()  # It also holds every draft, as it was typed.


def _tree(store: Store, conversation: str) -> _Tree:
    return {node.id: node for node in store.tree(conversation)}


def _history(tree: _Tree, reply: Node) -> list[Node]:
    """The messages above a reply, from the first."""
    line, parent = [], reply.parent
    while parent and (node := tree.get(parent)):
        line.append(node)
        parent = node.parent
    return line[::-1]


def _sides(line: list[Node], place: int, reply: Node, skip: int) -> tuple[list[Node], list[Node]]:
    """What the reply's prompt held before a place in its history, and after `skip` more."""
    dropped = reply.reply.dropped if reply.reply else 0
    return line[dropped:place], line[max(dropped, place + skip) :]


def _move(store: Store, messages: list[int], parent: int | None) -> None:
    with store.database.writing() as connection:
        statement = "UPDATE messages SET parent = ? WHERE id = ?"
        connection.executemany(statement, ((parent, message) for message in messages))
        store.database.outdate()


def _any_between(ids: Sequence[int], low: int | None, high: int) -> bool:
    return bisect_right(ids, low or 0) < bisect_right(ids, high)


def _clean_record(store: Store, tree: _Tree, node: Node, gone: Sequence[int], cut: bool) -> None:
    """Take out of a reply's record what it may quote of the messages `gone`.

    `cut`: its prompt held one of them.
    """
    if not (reply := node.reply):
        return
    previous = tree[node.parent].parent if node.parent and node.parent in tree else None
    if cut:
        notices = tuple(dict.fromkeys([*reply.notices, PROMPT_CHANGED]))
        error = reply.error and _FAILED  # A server's error may repeat the request.
        reply = reply.replace(notices=notices, fingerprint=None, error=error)
    # A miss quotes the turn before, another try at this one, or what has left the context.
    if reply.miss and (cut or reply.dropped or _any_between(gone, (previous or 1) - 1, node.id)):
        reply = reply.replace(miss=reply.miss.replace(before="", was="", now=""))
    # A reply that goes on from a part of another has the token ids of all of it.
    if reply.transcript and _any_between(gone, node.parent, node.id):
        own = reply.transcript.pins[-1:] if (reply.usage.generated or 0) > 1 else ()
        reply = reply.replace(transcript=reply.transcript.replace(pins=own))
    if reply != node.reply:
        store.update(node.replace(reply=reply))


def _title(store: Store, conversation: str) -> str:
    titles = store.database.column("SELECT title FROM conversations WHERE id = ?", conversation)
    return titles[0] if titles else ""


def _starts(text: str, title: str) -> bool:
    return bool(title) and one_line(text, len(title) + 60).startswith(title.removesuffix("…"))


def _retitle(store: Store, conversation: str) -> None:
    questions = (node for node in store.tree(conversation) if node.role == "user")
    first = next(questions, Node("user"))
    store.change(conversation, title=one_line(first.typed) or one_line(first.content))


def _clean_after_old_release(store: Store, conversation: str) -> None:
    """The part of the migration to format 3 that can wait, as it rewrites every prompt.

    Format 1 kept them whole, and formats 1 and 2 deleted only a message's row. An id that is
    missing shows where.
    """
    tree, title = _tree(store, conversation), _title(store, conversation)
    if tree and not (gone := _missing_ids(store, tree)):
        for message in tree:
            if prompt := store.prompts.get(message):
                store.prompts.keep(message, prompt)
        return
    prompts = store.prompts.copy(conversation)
    store.prompts.drop(conversation, 0)
    quoted = not tree or title.endswith("…")  # Whether the title was a message's start.
    for node in tree.values():
        prompt = kept = prompts.get(node.id)
        if prompt:
            store.prompts.keep(node.id, kept := _without_strays(prompt, tree, node, gone))
            if kept != prompt:
                was, now = (" ".join(version.text.split()) for version in (prompt, kept))
                quoted |= title in was and title not in now
        if miss := node.reply and node.reply.miss:
            quoted |= title[:30] in " ".join((miss.before + miss.was).split())
        _clean_record(store, tree, node, gone, kept != prompt)
    if quoted and not any(_starts(node.content, title) for node in tree.values()):
        _retitle(store, conversation)


def _without_strays(prompt: SentPrompt, tree: _Tree, reply: Node, gone: list[int]) -> SentPrompt:
    line, settings = _history(tree, reply), reply.reply and reply.reply.settings
    system = settings.system if settings else ""
    for place, child in enumerate([*line, reply]):
        if _any_between(gone, child.parent, child.id):
            prompt = without_strays(prompt, *_sides(line, place, reply, 0), system)
    return prompt


def _missing_ids(store: Store, tree: _Tree) -> list[int]:
    """The last id of each gap that may have opened among these messages, or before them."""
    query = """SELECT id - 1 FROM messages AS next WHERE id BETWEEN max(?, 2) AND ?
        AND NOT EXISTS (SELECT 1 FROM messages WHERE id = next.id - 1) ORDER BY id"""
    return store.database.column(query, min(tree, default=0), max(tree, default=0))
