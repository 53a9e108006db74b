__version__ = "0.1.0"


def versions() -> dict[str, str]:
    """What every saved file records."""
    import torch
    import transformers

    return {"interp": __version__, "torch": str(torch.__version__), "transformers": transformers.__version__}
