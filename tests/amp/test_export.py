"""An exported region runs under `torch.autocast`, and must still equal explicit casts."""

import pytest
import torch
from amp.explicit import BF16
from devices import DEVICE, only_on_the_cpu
from expecttest import assert_expected_inline
from torch import nn

from torchext import autocast


class InRegion(nn.Module):
    def __init__(self, inner, uses=1):
        super().__init__()
        self.inner, self.uses = inner, uses

    def forward(self, x):
        with autocast(DEVICE, BF16):
            return [self.inner(x) for _ in range(self.uses)]


def test_gradients_of_many_uses_are_summed_in_float32():
    # bfloat16 cannot tell 257 from 256.
    x = torch.ones(1, 1, dtype=BF16)
    exported = torch.export.export(InRegion(nn.Linear(1, 1, bias=False), 2), (x,)).module()
    many, one = exported(x)
    (256 * many.float() + one.float()).backward()
    assert next(exported.parameters()).grad.item() == 257


@only_on_the_cpu("elsewhere torch casts the same operators")
def test_a_cast_that_torch_would_not_repeat_is_refused():
    with pytest.raises(RuntimeError) as caught:
        torch.export.export(InRegion(nn.LSTM(2, 2)), (torch.ones(3, 2),))
    assert_expected_inline(
        str(caught.value),
        """autocast: aten::lstm.input would not be cast in the exported program, which runs under torch.autocast. Trace the function with make_fx first, which records the casts, and export that.""",
    )
