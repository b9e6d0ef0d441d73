"""A child that answers each job once the file that it names exists."""

import os
import time
from pathlib import Path

from thinkchat.support.child import Parent


def main():
    parent = Parent()
    for job in parent:
        Path(job["began"]).mkdir(exist_ok=True)
        while not Path(job["until"]).exists():
            time.sleep(0.01)
        parent.send({"pid": os.getpid()})
