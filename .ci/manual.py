"""MkDocs hooks. The notebooks and the changelog lie beside `docs/`, so the site gets copies, and links to those."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]


def on_files(files: Any, config: Any) -> None:
    for path in (ROOT / "CHANGELOG.md", *ROOT.glob("notebooks/*.ipynb")):
        files.append(File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=str(path)))


def on_page_markdown(markdown: str, **_: Any) -> str:
    return re.sub(r"\.\./(?=notebooks/|CHANGELOG\.md)|(?<=\]\()docs/", "", markdown)
