"""A matplotlib figure that displays itself in Jupyter. It is apart from `figures`, since matplotlib imports slowly."""

import io

from matplotlib.figure import Figure


class ShownFigure(Figure):
    """Draws itself in Jupyter, which a plain `Figure` does only once pyplot has been used."""

    def _repr_png_(self) -> bytes:
        self.savefig(image := io.BytesIO(), format="png")
        return image.getvalue()
