import base64
import io
import os
import zipfile
from pathlib import Path

import pytest
from PIL import Image

from tests.support import documents as made
from thinkchat.chat import documents
from thinkchat.chat.attachments import mentions, named
from thinkchat.store.conversations import Typed
from thinkchat.support.errors import ThinkchatError


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def text_of(name):
    (file,) = named(name)
    return file.content


def picture_of(name):
    (file,) = named(name)
    return file.media_type, Image.open(io.BytesIO(base64.b64decode(file.data)))


def test_a_pdf_keeps_its_headings_tables_and_pages_and_loses_no_text():
    made.write_invoice("Invoice.PDF")
    first, second, third = text_of("Invoice.PDF").split("\n\n[Page ")
    assert first.startswith("[Page 1]\n# Invoice 2041")
    assert "|Item|Qty|Price|" in first and "|Support|3|450.00|" in first
    assert first.endswith("\n69")
    assert second.startswith("2]\n[This page has no text")
    assert third.endswith("Words over a picture")
    assert mentions(Typed("@Invoice.PDF"))[0].note == "3 pages, 1 with no text"
    assert text_of("Invoice.PDF:3-") == f"[Page {third}"
    with pytest.raises(ThinkchatError, match="its pages are 1-3"):
        named("Invoice.PDF:4")


def test_a_line_with_an_address_stands_once():
    made.new_pdf("The terms are at https://example.org/terms and hold for a year.").output("a.pdf")
    assert text_of("a.pdf").count("example.org") == 1


def test_a_word_file_keeps_its_headings_lists_and_tables():
    made.write_notes("notes.docx")
    text = text_of("notes.docx")
    assert text.startswith("# Minutes\n\n## Costs\n\n* Zoë will order user_id cards.")
    assert "| Item | Qty | Price |\n| --- | --- | --- |\n| Hosting | 12 | 240.00 |" in text


@pytest.mark.parametrize("charset", ["utf-8", "utf-16", "windows-1252"])
def test_a_web_page_of_88_kb_is_its_text_and_a_range_is_its_source(charset):
    made.write_page(Path("page.html"), charset)
    text = text_of("page.html")
    assert text.startswith("Café\n\n# Opening hours\n\nAsk for max_size * 2.")
    assert "| Monday | 9 |" in text and "if a < b:\n    pass" in text and len(text) < 200
    if charset != "windows-1252":
        assert text_of("page.html:1-").startswith("<!doctype html>")


def test_a_folder_gives_source_and_a_glob_converts_what_it_asks_for():
    Path("docs").mkdir()
    Path("docs/index.html").write_text("<p>{{ title }}</p>")
    made.new_pdf("One").output("docs/a.pdf")
    assert [file.content for file in named("docs")] == ["<p>{{ title }}</p>"]
    assert "One" in text_of("docs/*.pdf")
    locked("docs/b.pdf")
    with pytest.raises(ThinkchatError, match=r"docs/b\.pdf: it is locked"):
        named("docs/*.pdf")


def locked(path):
    pdf = made.new_pdf("Secret")
    pdf.set_encryption("owner", "user")
    pdf.output(path)


def cut_off(write):
    def cut(path):
        write(path)
        os.truncate(path, Path(path).stat().st_size // 2)

    return cut


def holding(data):
    return lambda path: Path(path).write_bytes(data)


def huge(path):
    Path(path).touch()
    os.truncate(path, documents.FILE_LIMIT + 1)


def nested(path):
    made.write_notes("plain.docx")
    with zipfile.ZipFile("plain.docx") as source, zipfile.ZipFile(path, "w") as copy:
        for name in source.namelist():
            deep = b"<w:body>" + b"<w:p>" * 5000 + b"</w:p>" * 5000
            copy.writestr(name, source.read(name).replace(b"<w:body>", deep))


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("a.pdf", lambda path: made.add_scan(made.new_pdf()).output(path), "as in a scan"),
        ("a.pdf", locked, "locked with a password"),
        ("a.pdf", cut_off(made.write_invoice), "damaged, or is not a PDF"),
        ("a.pdf", holding(b""), "damaged, or is not a PDF"),
        ("a.pdf", huge, "larger than the limit of 50 MB"),
        ("a.pdf", lambda path: made.new_pdf(*"x" * 501).output(path), "as in a.pdf:1-50"),
        ("a.docx", holding(b"\xd0\xcf\x11\xe0" + bytes(600)), "locked with a password"),
        ("a.docx", cut_off(made.write_notes), "damaged, or is not a Word file"),
        ("a.docx", nested, "too deeply nested"),
        ("a.xlsx", holding(b"PK"), "Save it as PDF, .docx or CSV"),
        ("a.html", holding(b"<div id=app></div><script>go()</script>"), "a.html:1- is its source"),
        ("a.png", cut_off(made.write_picture), "damaged, or is not an image"),
        ("a.png", lambda path: Image.new("1", (20_000, 20_000)).save(path), "too large"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(name, write, cause):
    write(name)
    with pytest.raises(ThinkchatError, match=f"Cannot attach {name}: .*{cause}"):
        named(name)


def test_a_conversion_holds_nothing_up_and_one_that_is_killed_is_a_message(monkeypatch):
    children = []

    class Stuck(documents.Child):
        def send(self, packet):
            children.append(self)

    monkeypatch.setattr(documents, "Child", Stuck)
    made.write_notes("slow.docx")
    (mention,) = mentions(Typed("@slow.docx"))
    assert mention.reading and not mention.files
    children[0].close()
    mention.reading.wait()
    assert "takes over 20 seconds" in mentions(Typed("@slow.docx"))[0].refusal
    assert len(children) == 1


def test_a_photo_goes_upright_small_enough_and_without_its_place():
    notes = Image.Exif()
    notes[0x0112], notes[0x8825] = 6, {1: "N", 2: (48.0, 8.0, 0.0)}
    made.write_picture("photo.jpg", size=(4096, 1024), exif=notes)
    kind, picture = picture_of("photo.jpg")
    assert (kind, picture.size, dict(picture.getexif())) == ("image/jpeg", (512, 2048), {})


def test_other_images_become_png_on_white():
    Image.new("RGBA", (8, 8)).save("clear.webp", lossless=True)
    kind, picture = picture_of("clear.webp")
    assert (kind, picture.getpixel((0, 0))) == ("image/png", (255, 255, 255))
