"""Run PyTorch programs unchanged: their calls are recorded, and compiled at `backward`."""

from gradatim.extras import import_extra

import_extra("torch", "gradatim.torch")

from gradatim.torch.block import accelerate  # noqa: E402
from gradatim.torch.runs import Run  # noqa: E402

__all__ = ["Run", "accelerate"]
