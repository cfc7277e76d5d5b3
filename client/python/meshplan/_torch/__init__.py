"""The names of PyTorch and transformers that are private, or differ between supported versions.

tests/cuda/test_private_names.py looks up each of them, and so says which one a version has broken.
"""

from torch.utils import _pytree as pytree
