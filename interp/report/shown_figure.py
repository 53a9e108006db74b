"""Apart from `figures`, because importing matplotlib is slow."""

import io

from matplotlib.figure import Figure


class ShownFigure(Figure):
    """Draws itself in Jupyter, which a plain `Figure` does only once pyplot has been used."""

    def _repr_png_(self) -> bytes:
        self.savefig(image := io.BytesIO(), format="png")
        return image.getvalue()
