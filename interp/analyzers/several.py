"""Settings that take one value or several."""

from typing import Annotated, Any

from pydantic import BeforeValidator


def _apart(given: Any) -> Any:
    return [name.strip() for name in given.split(",")] if isinstance(given, str) and "," in given else given


Names = Annotated[tuple[str, ...] | str, BeforeValidator(_apart)]
"""Sites or columns. A string with commas, as the command line gives it, is several."""


def listed(setting: Any) -> list[Any]:
    """Without repeats."""
    return list(dict.fromkeys(setting)) if isinstance(setting, list | tuple) else [setting]
