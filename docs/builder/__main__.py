"""Run the code of the manual and of the README, and build the site in site/."""

import argparse
import concurrent.futures
import shutil
import subprocess
import sys
import time

from docs.builder import DOCS, ROOT, pages, site
from docs.builder.runs import PageFailed, Run, product_hash

WORK = ROOT / "build" / "manual"
PAGES_AT_ONCE = 2


def name_of(page):
    return site.in_site(page).with_suffix("").as_posix()


def find_runs():
    """Return a `Run` for each page that has code."""
    runs = {}
    for page in [*sorted(DOCS.rglob("*.md")), ROOT / "README.md"]:
        if pages.blocks(page.read_text("utf-8")):
            runs[page] = Run(page, WORK / "runs" / f"{name_of(page)}.run")
    return runs


def execute(runs):
    """Run those that are out of date, and exit if any has failed."""
    product = product_hash()

    def attempt(run):
        began = time.monotonic()
        try:
            run.execute(product)
        except PageFailed as failure:
            return str(failure)
        print(f"{time.monotonic() - began:4.0f} s  {name_of(run.page)}", flush=True)
        return ""

    stale = [run for run in runs if not run.is_current(product)]
    # The longest go first, so that no core is left alone with one at the end.
    stale.sort(key=lambda run: len(run.code), reverse=True)
    with concurrent.futures.ThreadPoolExecutor(PAGES_AT_ONCE) as pool:
        failures = [text for text in pool.map(attempt, stale) if text]
    if failures:
        sys.exit("\n".join(failures))


def build_site(runs, is_draft):
    settings = site.write(WORK / "project", runs, is_draft)
    command = [sys.executable, "-m", "zensical", "build", "--config-file", settings]
    if not is_draft:
        command.append("--strict")
    if subprocess.run(command, cwd=ROOT).returncode:
        sys.exit("Zensical could not build the site. Its reasons are above.")
    shutil.rmtree(ROOT / "site", ignore_errors=True)
    shutil.move(settings.parent / "site", ROOT / "site")
    print(f"Open {ROOT / 'site' / 'index.html'}")


def main():
    parser = argparse.ArgumentParser(prog="python -m docs.builder", description=__doc__)
    parser.add_argument(
        "--draft",
        nargs="*",
        metavar="PAGE",
        help="run only these pages, such as `tutorial`; the others show their last outputs, if any",
    )
    draft = parser.parse_args().draft
    runs = find_runs()
    by_name = {name_of(page): run for page, run in runs.items()}
    chosen = by_name if draft is None else draft
    if unknown := set(chosen) - set(by_name):
        parser.error(f"No page with code is named {sorted(unknown)}. Choose from {list(by_name)}.")
    execute([run for name, run in by_name.items() if name in chosen])
    build_site(runs, is_draft=draft is not None)


if __name__ == "__main__":
    main()
