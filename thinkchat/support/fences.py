"""Fenced code in Markdown, as models write it."""

import re

from thinkchat.support.records import Record

FENCE = re.compile(r"( *(?:[-*+] +|\d+[.)] +)?)(`{3,}(?=[^`]*$)|~{3,})\s*([^\s`]*)")


class Fence(Record, frozen=True):
    indent: int
    marker: str
    language: str
    depth: int = 0  # How many fences are open inside it.

    @staticmethod
    def opened_by(line: str) -> "Fence | None":
        opening = FENCE.match(line)
        return Fence(len(opening[1]), opening[2], opening[3]) if opening else None

    def after(self, line: str) -> "Fence | None":
        """The fence after this line; None if it closes. Markdown can hold fences of its length."""
        bare = line.strip()
        if not bare.startswith(self.marker) or len(line) - len(line.lstrip()) >= self.indent + 4:
            return self
        if not bare.strip(self.marker[0]):
            return self.replace(depth=self.depth - 1) if self.depth else None
        nests = self.language.lower() in ("markdown", "md", "mdx") and FENCE.match(line)
        return self.replace(depth=self.depth + 1) if nests else self


class CodeBlock(Record, frozen=True):
    """`info` is what follows the opening fence, and `lead` the prose since the block before."""

    code: str
    info: str = ""
    lead: str = ""
    closed: bool = True


def code_blocks(text: str) -> list[CodeBlock]:
    """The fenced code in a text, as it was written."""
    blocks, lines, info, lead = [], list[str](), "", ""
    fence: Fence | None = None
    for line in text.split("\n"):
        if fence and (fence := fence.after(line)) is None:
            blocks.append(CodeBlock("\n".join(lines), info, lead))
            lines = []
        elif fence:
            lines.append(dedent_line(line, fence.indent))
        elif fence := Fence.opened_by(line):
            info, lead, lines = line.partition(fence.marker)[2].strip(), "\n".join(lines), []
        else:
            lines.append(line)
    return [*blocks, CodeBlock("\n".join(lines), info, lead, closed=False)] if fence else blocks


def dedent_line(line: str, indent: int) -> str:
    return line[:indent].lstrip(" ") + line[indent:]
