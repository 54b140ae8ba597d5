"""The hooks of the backward pass."""

import torch

from secateur.importance.sensitivity import _register_gradient_hook


def test_an_output_that_nothing_reads_is_not_observed():
    """For example cuDNN's sequence of hidden states, when a model reads only the last state."""
    read, unread = torch.ones(2, 3, requires_grad=True).unbind()
    gradients = {}
    _register_gradient_hook(read, gradients.__setitem__, "read")
    _register_gradient_hook(unread, gradients.__setitem__, "unread")
    (2 * read).sum().backward()
    torch.testing.assert_close(gradients, {"read": torch.full((3,), 2.0)})
