"""The reference backend can be captured in a CUDA graph."""

import pytest
import torch
from cases import by_slicing
from helpers import assert_same_bits, random_images
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pylatent import preprocess
from pylatent.kernels.backends import reference
from pylatent.kernels.checks import checked_call


class OutsideTensors(TorchDispatchMode):
    """Lists the operations that read a tensor which was neither given nor made by an operation."""

    def __init__(self, given):
        super().__init__()
        self.known, self.readers = list(given), []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        for tensor in filter(torch.is_tensor, tree_leaves((arguments, keywords))):
            if not any(tensor is known for known in self.known):
                self.readers.append(operation)
        result = operation(*arguments, **keywords or {})
        self.known += tree_leaves(result)
        return result


# An upload shows on the CPU. Meta tensors have no values, so whatever would wait for one raises.
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_it_uploads_nothing_keeps_nothing_and_reads_nothing_back(dtype, device):
    images = torch.ones(2, 5, 7, 3, dtype=dtype, device=device)
    geometry = [torch.ones(2, *width, dtype=int, device=device) for width in ([4], [2], [])]
    call = checked_call(images, ((0.1, 0.2, 0.3), 0.5, 255.0, (1, 2, 3)), geometry, False)
    out = torch.empty(2, 3, 5, 7, device=device)
    for _ in range(2):  # the second call would find what the first had cached
        with OutsideTensors([*call, out]) as mode:
            reference.run(call, out)
        assert mode.readers == []


def test_constants_keep_their_last_bit_and_the_sign_of_zero():
    images, boxes = random_images(1, 4, 4, 3), torch.tensor([[0, 0, 2, 2]])
    options = {"mean": (0, 0, 1 / 3), "std": (1, 1, 1e39), "max_value": 1, "fill": (0.0, -0.0, 0.1)}
    result = preprocess(images, boxes=boxes, backend="reference", **options)
    assert_same_bits(result, by_slicing(images, boxes=boxes.numpy(), **options))
