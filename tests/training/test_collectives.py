"""Each collective and its backward on real ranks, against indexing of the unsharded tensor."""

import itertools

import pytest
import torch

from meshplan._distributed.collectives import build_collective
from meshplan._distributed.mesh import Mesh
from meshplan._model.tensor_types import widened
from meshplan._verify import ranks
from tests.training import programs

SHAPE = (3, 72, 24)
SPLITS = [(1, 1), (1, 6), (2, 1), (2, 2)]  # As (dim, blocks).
KINDS = {
    ("whole", "whole"): "identity",
    ("whole", "split"): "slice",
    ("whole", "partial"): "mask",
    ("split", "whole"): "all_gather",
    ("split", "split"): "all_to_all",
    ("split", "partial"): "pad",
    ("partial", "whole"): "all_reduce",
    ("partial", "split"): "reduce_scatter",
    ("partial", "partial"): "identity",
}
# What the devices hold of a value, and of its gradient.
PLACEMENTS = [("whole", "whole"), ("whole", "partial"), ("partial", "whole")]
PLACEMENTS += [(split, split) for split in SPLITS]
CHANGES = list(itertools.permutations(PLACEMENTS, 2))


def terms(seed, size):
    """One term for each device. They are small integers, so that sums are exact."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-9, 9, (size, *SHAPE), generator=generator).float()


def held(terms, placement, device):
    if placement == "partial":
        return terms[device]
    if placement == "whole":
        return terms.sum(0)
    dim, blocks = placement
    index = torch.arange(SHAPE[dim])
    owners = index // (SHAPE[dim] // blocks // len(terms)) % len(terms)
    return terms.sum(0).index_select(dim, index[owners == device])


def kind(source, target):
    return KINDS[tuple("split" if isinstance(p, tuple) else p for p in (source, target))]


def local_split(split, other, size):
    """Blocks count in the tensor that lacks both splits."""
    if not isinstance(split, tuple):
        return None
    nested = isinstance(other, tuple) and other[0] == split[0] and other[1] < split[1]
    return split[0], split[1] // size if nested else split[1]


def changes(size):
    """Two splits of one dimension must be two digits of its index."""
    return [
        (a, b)
        for a, b in CHANGES
        if not (a[0][0] == b[0][0] == 2 and size == 3)  # Only splits start with a number.
    ]


def run_changes(sizes, axis, overlaps):
    mesh = Mesh(programs.empty_plan(*sizes).proto.program, torch.device("cpu"))
    size, device, results = sizes[axis], mesh.coordinate(axis), []
    for (source, source_gradient), (target, target_gradient) in changes(size):
        message = programs.collective(
            axis,
            size,
            kind(source, target),
            kind(target_gradient, source_gradient),
            local_split(source, target, size),
            local_split(target, source, size),
        )
        message.overlaps = overlaps
        x = held(terms(0, size), source, device).mT.contiguous().mT.requires_grad_()
        gradient = held(terms(1, size), target_gradient, device)
        y = build_collective(message, mesh)(x)
        y = y.finish() if overlaps else y
        y.backward(gradient)
        assert torch.equal(x, held(terms(0, size), source, device))
        assert torch.equal(gradient, held(terms(1, size), target_gradient, device))
        results.append((y.detach(), x.grad))
    return results


@pytest.mark.parametrize(
    ("sizes", "group", "overlaps"),
    [((3,), [0, 1, 2], False), ((3,), [0, 1, 2], True), ((2, 2), [1, 3], False)],
)
def test_collectives_keep_the_value_and_its_gradient(sizes, group, overlaps):
    results = ranks.on_gloo(group[-1] + 1, run_changes, sizes, 0, overlaps)
    size = len(group)
    for index, (source, target) in enumerate(changes(size)):
        for seed, placement in enumerate((target[0], source[1])):
            found = [results[rank][index][seed] for rank in group]
            if placement == "partial":
                assert torch.equal(sum(found), terms(seed, size).sum(0)), (source, target)
            else:
                for device, tensor in enumerate(found):
                    expected = held(terms(seed, size), placement, device)
                    assert torch.equal(tensor, expected), (source, target)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.complex64])
def test_a_copy_in_wide_elements_keeps_every_bit(dtype):
    torch.manual_seed(0)
    bits = torch.randint(256, (3, 4, 64 * dtype.itemsize), dtype=torch.uint8)
    whole = bits.index_fill(1, torch.tensor([0]), 255).view(dtype)  # With NaNs.
    views = whole.transpose(0, 1), whole[..., 16:48], whole[..., 1:33], whole[..., :31], whole.mT
    assert [widened(x).itemsize == 16 for x in views] == [True, True, False, False, False]
    for x in views:
        copies = widened(x).contiguous().view(dtype), x.contiguous()
        assert torch.equal(*(each.view(torch.uint8) for each in copies))
