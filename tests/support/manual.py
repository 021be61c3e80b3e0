"""The manual's own examples."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page, language, heading=""):
    """The code blocks of a page, from a heading on."""
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text[text.index(heading) :], flags=re.M | re.S)
