"""Users' files as checked records and prompts."""

from interp.inputs.prompt_files import read_prompts
from interp.inputs.tables import Row, read_rows

__all__ = ["Row", "read_prompts", "read_rows"]
