"""Every relative link in a page, and every mention of a page in any file, leads somewhere."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
FOLDERS = (".ci", "benchmarks", "docs", "examples", "hydra_plugins", "recipes", "scripts", "tests", "verl_ext")
MENTION = re.compile(r"(?<![\w/.-])docs/[\w-]+\.(?:md|png)(?:#[\w-]+)?")


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(target, folder, page=None):
    name, _, anchor = target.partition("#")
    path = folder / name if name else page
    return path.exists() and (not anchor or anchor in anchors(path))


def test_every_relative_link_resolves():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))]
    assert links
    assert [(page.name, link) for page, link in links if not resolves(link, page.parent, page)] == []


def test_every_mention_of_a_page_resolves():
    paths = [*ROOT.iterdir(), *(path for folder in FOLDERS for path in (ROOT / folder).rglob("*"))]
    files = [path for path in paths if path.is_file() and path.suffix != ".pyc"]
    mentions = [(path, each) for path in files for each in MENTION.findall(path.read_text(errors="ignore"))]
    assert mentions
    assert [(str(path.relative_to(ROOT)), each) for path, each in mentions if not resolves(each, ROOT)] == []
