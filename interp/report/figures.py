"""matplotlib figures as images that a page can hold."""

import base64
import io
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def figure_url(draw: Callable[["Figure"], object], size: tuple[float, float]) -> str:
    """What `draw` puts on a figure of so many inches. Its text is never read as maths, and it is the same each time."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "interp"}):
        figure, image = Figure(figsize=size, layout="constrained"), io.BytesIO()
        draw(figure)
        figure.savefig(image, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
