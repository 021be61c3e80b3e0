"""The manual's own examples."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]


def all_blocks(page, heading=""):
    """The language and the text of each code block of a page, from a heading on."""
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(
        r"^```(\S*)\n(.*?)^```", text[text.index(heading) :].replace("```{", "```"), re.M | re.S
    )


def blocks(page, language, heading=""):
    return [text for found, text in all_blocks(page, heading) if found == language]
