"""Runs a page in a process of its own, and keeps what it printed and drew."""

import hashlib
import importlib.metadata
import json
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile

from docs.builder import BUILDER, ROOT, child, pages

MAX_SECONDS = 900
RECORD = "record.json"


class PageFailed(Exception):
    pass


def product_hash():
    """Return a hash of all that decides a page's outputs, besides its own code."""
    files = [*sorted(ROOT.glob("evojax_lab/**/*.py")), BUILDER / "child.py"]
    versions = sorted(f"{x.name} {x.version}" for x in importlib.metadata.distributions())
    contents = [path.read_text("utf-8") for path in files]
    return hashlib.sha256(repr([contents, versions]).encode()).hexdigest()


class Run:
    """The last run of a page's code, which is kept in `folder`. Editing prose does not spoil it."""

    def __init__(self, page, folder):
        self.page = page
        self.folder = folder
        markdown = page.read_text("utf-8")
        self.code = [block.code for block in pages.blocks(markdown)]
        # A picture that is not in the repository must be written by the code.
        self.wanted = [x for x in pages.pictures(markdown) if not (page.parent / x).exists()]

    def is_current(self, product):
        has_pictures = all((self.folder / name).exists() for name in self.wanted)
        return has_pictures and self._record().get("product") == product

    def outputs(self):
        """Return the output of each block, or none if this code has not been run."""
        return [pages.Output(*x) for x in self._record().get("outputs", [])]

    def pictures(self):
        return [path for path in self.folder.glob("*") if path.name != RECORD]

    def execute(self, product):
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        with tempfile.TemporaryDirectory() as name:
            scratch = pathlib.Path(name)
            printed = _run_child(self.page, scratch)
            texts = printed.split(child.END_OF_BLOCK)[:-1]
            if len(texts) != len(self.code):
                raise PageFailed(f"{self.page} ended its process before its last block.")
            self._keep_pictures(scratch)
            outputs = []
            for number, text in enumerate(texts):
                figures = (scratch / child.FIGURES).glob(f"{self.page.stem}-{number}-*.png")
                outputs.append(pages.Output(text, sorted(path.name for path in figures)))
        record = {"code": self.code, "product": product, "outputs": outputs}
        (self.folder / RECORD).write_text(json.dumps(record))

    def _keep_pictures(self, scratch):
        shutil.copytree(scratch / child.FIGURES, self.folder, dirs_exist_ok=True)
        for name in self.wanted:
            if "/" in name or not (scratch / name).exists():
                raise PageFailed(f"{self.page} shows {name}, but its code does not write that.")
            shutil.copy(scratch / name, self.folder)

    def _record(self):
        path = self.folder / RECORD
        if not path.exists():
            return {}
        record = json.loads(path.read_text())
        return record if record["code"] == self.code else {}


def _run_child(page, scratch):
    """Return what the page printed."""
    command = [sys.executable, "-u", "-m", child.__name__, str(page)]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUTF8": "1"}
    # With a pipe in place of a file, a worker that outlives the page would hold up the build.
    with tempfile.TemporaryFile("w+", encoding="utf-8") as printed:
        try:
            subprocess.run(
                command,
                cwd=scratch,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=printed,
                timeout=MAX_SECONDS,
                check=True,
            )
        except subprocess.TimeoutExpired:
            raise PageFailed(f"{page} has not ended in {MAX_SECONDS} s.") from None
        except subprocess.CalledProcessError:
            raise PageFailed(f"{page} has failed. Its traceback is above.") from None
        printed.seek(0)
        return printed.read()
