"""Changes to the few of PyTorch's samples that would otherwise test nothing."""

import torch

# Their only sample comes so close to a pole that finite differences never settle.
_SHRUNK = {"acos": 0.9, "asin": 0.9, "atanh": 0.9, "erfinv": 0.9, "tan": 0.1}


def operator_of(info):
    if info.name == "item":  # A loop cannot stack Python numbers.
        return lambda x: torch.tensor(info.op(x), dtype=x.dtype, device=x.device)
    return info.op


def repaired(info, sample, smooth):
    name = info.name.removeprefix("nn.functional.")
    if name.startswith("fractional_max_pool"):
        # Given its random numbers, it draws none.
        spatial = int(name[-2])
        rows = (1, *sample.input.shape[:-spatial])[-2:]
        sample.kwargs["_random_samples"] = torch.rand(*rows, spatial, dtype=sample.input.dtype).to(
            sample.input
        )
    elif name.startswith("max_unpool") and smooth:
        # Where indices repeat, torch leaves the result unspecified.
        indices, *rest = sample.args
        area = indices.shape[-int(name[-2]) :]
        distinct = (
            torch.randperm(area.numel()).to(indices).view(area).expand_as(indices).contiguous()
        )
        sample.args = distinct, *rest
    elif name in _SHRUNK and smooth:
        sample.input = _leaf(sample.input * _SHRUNK[name], smooth)
    elif name == "multi_head_attention_forward" and smooth:
        sample.kwargs["training"] = False  # Every one of them has dropout.
    elif name == "grid_sampler_3d":
        # Among thousands of points, any step takes one across the edge of a cell.
        grid, *rest = sample.args
        sample.input = _leaf(sample.input[..., :4, :5, :6], smooth)
        sample.args = _leaf(grid[:, :2, :3, :2], smooth), *rest
    return sample


def _leaf(x, requires_grad):
    return x.detach().contiguous().requires_grad_(requires_grad)
