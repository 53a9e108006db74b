"""The pages of the manual, and the commands on them."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]
MANUAL = {page.stem: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def commands(page):
    """The arguments of each indented `interp` line."""
    lines = re.findall(r"^    (?:\.venv/bin/)?interp (\w.*)", MANUAL[page].replace("\\\n", " "), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]
