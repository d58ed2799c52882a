import torch

from opsreg.kernels.hstu.norm import Norm


def test_neighbours_and_an_elements_parts_are_dropped_independently(device, on_kernels):
    """The rate lies between two values of the high byte, so the shared low byte counts too."""
    ones, rate, seed = torch.ones(2048, 62, device=device), 25.5 / 256, torch.tensor([3])
    norm = Norm(
        ones, None, ones[0], 1e-6, u=ones, concat_u=True, concat_x="raw", dropout=rate,
        seed=seed.to(device),
    )  # fmt: skip
    with on_kernels():
        y = norm.forward()
    torch.testing.assert_close(y.unique().cpu(), torch.tensor([0, 1 / (1 - rate)]))
    dropped = (y == 0).float().view(-1, 2, 3, 62)
    assert abs(dropped.mean() - rate) < 1.5e-3
    # Two rows, three parts and six columns at a time.
    nearby = dropped[..., :60].unflatten(3, (10, 6)).movedim(3, 1).reshape(-1, 36)
    assert (nearby.T.corrcoef().cpu() - torch.eye(36)).abs().max() < 0.045
