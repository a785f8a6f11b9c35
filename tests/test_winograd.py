import torch
from hypothesis import given
from hypothesis import strategies as st
from support import seeded

from lcm_toolkit.runtime.cpu import winograd

sides, few = st.integers(1, 23), st.integers(1, 3)


@given(few, st.integers(1, 40), few, sides, sides, st.booleans())
def test_it_is_the_direct_convolution(count, inputs, outputs, height, width, channels_last):
    shapes = [(count, inputs, height, width), (outputs, inputs, 3, 3), (outputs,)]
    images, weight, bias = (torch.randn(x, generator=seeded(len(x))) for x in shapes)
    if channels_last:
        images = images.contiguous(memory_format=torch.channels_last)
    expected = torch.conv2d(images.double(), weight.double(), bias.double(), padding=1)
    found = winograd.convolve(images, winograd.transformed(weight), bias)
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=1e-4 * inputs**0.5)
