"""One analyzer over many checkpoints or seeds, as a curve with its spread."""

from interp.analyzers.series.view import Run, SeriesFindings, SeriesResult
