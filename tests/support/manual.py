"""The pages of the manual, and the parts of them that tests look at."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]


@dataclass
class Page:
    path: Path

    def __str__(self):
        return self.path.relative_to(ROOT).as_posix()

    @cached_property
    def text(self):
        return self.path.read_text("utf-8")

    @cached_property
    def _tokens(self):
        return MarkdownIt().enable("table").parse(self.text)

    def blocks(self):
        """The language and the text of each block of code."""
        return [(token.info.strip(), token.content) for token in self._tokens if token.type in ("fence", "code_block")]

    def _inline(self, *kinds):
        return [child for token in self._tokens for child in token.children or () if child.type in kinds]

    def spans(self):
        """The code within sentences and tables."""
        return [token.content for token in self._inline("code_inline")]

    def links(self):
        return [token.attrs.get("href") or token.attrs["src"] for token in self._inline("link_open", "image")]

    def anchors(self):
        """As GitHub makes them of the headings."""
        titles = (self._tokens[at + 1].content for at, token in enumerate(self._tokens) if token.type == "heading_open")
        return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}

    def section(self, title):
        """From a second-level heading to the next."""
        return self.text.split(f"\n## {title}\n")[1].split("\n## ")[0]


PAGES = [Page(path) for path in (ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md")))]
