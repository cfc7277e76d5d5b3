"""The names of PyTorch and transformers that are private, or differ between supported versions.

No other package uses such a name, except for ATen's operators. tests/cuda/test_private_names.py
enforces that, and looks up each name here, so it says which one a new version has broken.
"""

from torch.utils import _pytree as pytree
