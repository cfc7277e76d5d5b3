"""Tensor types, between PyTorch and the API."""

import torch

from meshplan.v1 import graph_pb2


def name_of(value: torch.dtype | torch.layout | torch.memory_format) -> str:
    return str(value).removeprefix("torch.")


def type_of(tensor: torch.Tensor) -> graph_pb2.TensorType:
    strides = () if tensor.is_contiguous() else tensor.stride()
    return graph_pb2.TensorType(dtype=name_of(tensor.dtype), shape=tensor.shape, strides=strides)
