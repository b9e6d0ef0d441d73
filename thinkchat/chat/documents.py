"""PDFs, Word files and web pages as Markdown, and images in a form that servers take.

Each is converted once, in a child process with limits on time and memory, so that no file can
hang the chat or take it down.
"""

import base64
import contextlib
import io
import re
import resource
import signal
import threading
import warnings
from collections.abc import Callable
from functools import lru_cache
from itertools import groupby
from pathlib import Path

from thinkchat.support.child import Child, Json, Parent
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import MB
from thinkchat.support.text import counted, size_label, well_formed

FILE_LIMIT, MOST_PAGES, TIME_LIMIT_S = 50 * MB, 500, 20
LONGEST_SIDE = 2048  # Pixels. Servers scale a larger image down themselves.
_MEMORY_LIMIT = 2000 * MB
_IMAGES = ".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tif", ".tiff"
KINDS = {".pdf": "pdf", ".docx": "word", ".html": "page", ".htm": "page", ".xhtml": "page"}
KINDS |= dict.fromkeys(_IMAGES, "image")
_OLE = b"\xd0\xcf\x11\xe0"  # Word wraps a locked file in its old container.
_NO_TEXT = "[This page has no text. It may be a scan or a picture.]"
_SELF_LINK = re.compile(r"\[(\S+)\]\(\1\)")
_MARKUP = re.compile(r"\]\(\S+\)|</?\w+>")
Pages = tuple[int, int | None]


class StillReading(Exception):
    """A conversion is under way. Ask again, or wait until it is `done`."""

    def __init__(self, done: threading.Event) -> None:
        self.done = done


def kind_of(path: Path) -> str | None:
    return KINDS.get(path.suffix.lower())


def converted(path: Path, digest: str, pages: Pages | None = None) -> Json:
    """A document's `text` and a `note` on it, or an image's `media_type` and `data`."""
    conversion = _conversion(path, digest, pages)
    if not conversion.done.is_set():
        raise StillReading(conversion.done)
    if problem := conversion.result.get("problem"):
        raise ThinkchatError(problem)
    return conversion.result


class _Conversion:
    def __init__(self, path: Path, digest: str, pages: Pages | None) -> None:
        self.done = threading.Event()
        self.result: Json = {}
        Child(__name__, self._hear).send({"path": str(path), "pages": pages})

    def _hear(self, packet: Json | None) -> None:
        died = {"problem": f"it takes over {TIME_LIMIT_S} seconds or too much memory to read"}
        self.result = self.result or packet or died
        self.done.set()


_conversion = lru_cache(maxsize=64)(_Conversion)


# In the child.


def _pdf(path: Path, pages: Pages | None) -> Json:
    import pdf_inspector

    try:
        count = pdf_inspector.classify_pdf(str(path)).page_count
    except ValueError as error:
        if "encrypted" in str(error):
            raise ThinkchatError("it is locked with a password") from None
        raise
    first, last = pages or (1, None)
    numbers = list(range(first, min(last or count, count) + 1))
    if first < 1 or not numbers:
        raise ThinkchatError(f"its pages are 1-{count}")
    if len(numbers) > MOST_PAGES:
        some = f"{path.name}:1-50"
        raise ThinkchatError(f"it has over {MOST_PAGES} pages. Name some, as in {some}")
    layout = pdf_inspector.extract_pages_markdown(str(path), [number - 1 for number in numbers])
    runs: dict[int, list[tuple[int, str]]] = {number: [] for number in numbers}
    for item in pdf_inspector.extract_text_with_positions(str(path), numbers):
        if item.item_type in ("text", "form_field"):
            runs[item.page].append((round(item.y), item.text))
    texts = {
        page.page + 1: _with_the_rest(page.markdown, runs[page.page + 1]) for page in layout.pages
    }
    if not any(texts.values()):
        raise ThinkchatError("it has no text, as in a scan. Run OCR on it first")
    blank = list(texts.values()).count("")
    return {
        "text": "\n\n".join(f"[Page {at}]\n{text or _NO_TEXT}" for at, text in texts.items()),
        "note": counted(len(texts), "page") + (f", {blank} with no text" if blank else ""),
    }


def _with_the_rest(markdown: str, runs: list[tuple[int, str]]) -> str:
    """The layout leaves out what it takes for a page number, and all text over a picture."""

    def letters(text: str) -> str:
        return "".join(filter(str.isalnum, text))

    markdown = _SELF_LINK.sub(r"\1", markdown)
    # What looks like markup may be the page's own text, so both readings count.
    held = f"{letters(markdown)} {letters(_MARKUP.sub('', markdown))}"
    rest = [(height, text) for height, text in runs if letters(text) not in held]
    lines = [" ".join(text for _, text in line) for _, line in groupby(rest, lambda run: run[0])]
    return "\n".join([markdown, *lines]).strip()


def _word(path: Path, pages: Pages | None) -> Json:
    import mammoth

    data = path.read_bytes()
    if data.startswith(_OLE):
        raise ThinkchatError("it is locked with a password, or in Word's older format")
    html = mammoth.convert_to_html(
        io.BytesIO(data),
        style_map="p[style-name='Title'] => h1:fresh",
        convert_image=mammoth.images.img_element(lambda image: {"alt": image.alt_text or "image"}),
    )
    if not (text := _markdown(html.value, without=[])):
        raise ThinkchatError("it has no text")
    return {"text": text, "note": "as text"}


def _page(path: Path, pages: Pages | None) -> Json:
    if not (text := _markdown(path.read_bytes(), without=["a"])):
        raise ThinkchatError(f"it shows no text without its scripts. {path.name}:1- is its source")
    return {"text": text, "note": "as text"}


def _markdown(html: str | bytes, without: list[str]) -> str:
    """The tags in `without` leave only their text."""
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    page = BeautifulSoup(html, "html.parser")
    for furniture in page(["script", "style", "noscript", "template", "svg", "nav"]):
        furniture.extract()
    for picture in page("img"):
        picture.replace_with(f"[{picture['alt']}]" if picture.get("alt") else "")
    converter = MarkdownConverter(
        strip=without,
        heading_style="atx",
        table_infer_header=True,
        escape_asterisks=False,
        escape_underscores=False,
        sup_symbol="<sup>",
        sub_symbol="<sub>",
    )
    return converter.convert_soup(page).strip()


def _image(path: Path, pages: Pages | None) -> Json:
    """Written anew, which also leaves out what a camera notes, such as the place."""
    from PIL import Image, ImageOps

    with Image.open(path, formats=["PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF"]) as opened:
        form = "JPEG" if opened.format in ("JPEG", "MPO") else "PNG"
        opened.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
        upright = ImageOps.exif_transpose(opened).convert("RGBA")
    picture = Image.new("RGB", upright.size, "white")  # Servers would make what is clear black.
    picture.paste(upright, mask=upright)
    picture.save(data := io.BytesIO(), form, quality=92)
    return {
        "media_type": f"image/{form.lower()}",
        "data": base64.b64encode(data.getvalue()).decode(),
        "note": f"image, {picture.width}×{picture.height}",
    }


_READERS: dict[str | None, tuple[Callable[[Path, Pages | None], Json], str]] = {
    "pdf": (_pdf, "a PDF"),
    "word": (_word, "a Word file"),
    "page": (_page, "a web page"),
    "image": (_image, "an image"),
}


def _convert(path: Path, pages: Pages | None) -> Json:
    from PIL.Image import DecompressionBombError

    read, what = _READERS[kind_of(path)]
    try:
        result = read(path, pages)
    except ThinkchatError as error:
        return {"problem": str(error)}
    except (MemoryError, RecursionError, DecompressionBombError):
        return {"problem": "it is too large or too deeply nested to read"}
    except Exception:  # Each library has errors of its own for a broken file.
        return {"problem": f"it is damaged, or is not {what}"}
    return result | {"text": well_formed(result.get("text", ""))}


def check_size(path: Path) -> None:
    if path.stat().st_size > FILE_LIMIT:
        raise ThinkchatError(f"it is larger than the limit of {size_label(FILE_LIMIT)}")


def main() -> None:
    with contextlib.suppress(ValueError, OSError):  # macOS refuses this limit.
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT, _MEMORY_LIMIT))
    signal.alarm(TIME_LIMIT_S)  # Its default action ends even a native call.
    warnings.simplefilter("ignore")
    parent = Parent()
    job = next(iter(parent))
    parent.send(_convert(Path(job["path"]), job["pages"]))
