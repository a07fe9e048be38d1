"""Score vision backbones against human object grouping. Start at `harness.evaluate`."""

import lazy_loader

# The public names are those of __init__.pyi. Each is imported on first use, so the command line starts without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
