"""Builds the manual as a site. CONTRIBUTING.md says how to write a page."""

import pathlib

BUILDER = pathlib.Path(__file__).resolve().parent
DOCS = BUILDER.parent
ROOT = DOCS.parent
