"""Documents and images, written by other libraries than those that read them."""

import docx
from fpdf import FPDF
from PIL import Image

ROWS = [("Item", "Qty", "Price"), ("Hosting", "12", "240.00"), ("Support", "3", "450.00")]
PAGE = """<!doctype html><html><head><meta charset="{charset}"><title>Café</title>
<style>{filler}</style><script>{filler}</script></head><body>
<nav><a href="/">Home</a></nav><h1>Opening hours</h1>
<p>Ask for <a href="/a/long/address">max_size</a> * 2.<img src="data:,{filler}"></p>
<table><tr><td>Day</td><td>From</td></tr><tr><td>Monday</td><td>9</td></tr></table>
<pre><code>if a &lt; b:\n    pass</code></pre></body></html>"""


def new_pdf(*pages):
    pdf = FPDF()
    pdf.set_font("Helvetica", size=11)
    for text in pages:
        pdf.add_page()
        pdf.cell(text=text)
    return pdf


def add_scan(pdf):
    pdf.add_page()
    pdf.image(Image.effect_noise((600, 800), 50), 0, 0, 210)
    return pdf


def write_invoice(path):
    pdf = new_pdf()
    pdf.add_page()
    pdf.set_font("Helvetica", "B", 20)
    pdf.cell(text="Invoice 2041", h=15, new_x="LMARGIN", new_y="NEXT")
    pdf.set_font("Helvetica", size=11)
    terms = "Payable within 30 days of the date above. Please quote the number of this invoice."
    pdf.multi_cell(0, 10, terms, new_x="LMARGIN")
    with pdf.table() as table:
        for row in ROWS:
            table.row(row)
    pdf.cell(text="69")
    add_scan(pdf)
    add_scan(pdf).text(20, 20, "Words over a picture")
    pdf.output(str(path))


def write_notes(path):
    document = docx.Document()
    document.add_heading("Minutes", 0)
    document.add_heading("Costs", 2)
    document.add_paragraph("Zoë will order user_id cards.", style="List Bullet")
    table = document.add_table(rows=len(ROWS), cols=3)
    for row, values in zip(table.rows, ROWS, strict=True):
        for cell, value in zip(row.cells, values, strict=True):
            cell.text = value
    document.save(str(path))


def write_page(path, charset="utf-8"):
    path.write_bytes(PAGE.format(charset=charset, filler="x" * 29_000).encode(charset))


def write_picture(path, colour="red", size=(64, 48), **options):
    Image.new("RGB", size, colour).save(path, **options)
