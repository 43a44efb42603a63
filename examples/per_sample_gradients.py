"""Lists the digits most likely to be mislabelled, by the norm of each one's own gradient.

A trained network has little to learn from an image whose label it agrees with. To show that this
works, a few labels are spoiled first.
"""

import argparse
from typing import Any

import torch
import torch.nn.functional as F
from digits import load, small_cnn
from torch import Tensor, nn

import torchext


def fit(images: Tensor, labels: Tensor, epochs: int) -> nn.Module:
    model = small_cnn()
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    for _ in range(epochs):
        for batch in torch.randperm(len(images)).split(32):
            optimizer.zero_grad()
            F.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
    return model


def gradient_norms(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    def loss(params: Any, image: Tensor, label: Tensor) -> Tensor:
        return F.cross_entropy(torchext.functional_call(model, params, (image[None],))[0], label)

    def norm(params: Any, image: Tensor, label: Tensor) -> Tensor:
        grads = torchext.grad(loss)(params, image, label)
        return torch.cat([grad.flatten() for grad in grads.values()]).norm()

    params = {name: p.detach() for name, p in model.named_parameters()}
    return torchext.vmap(norm, in_dims=(None, 0, 0), chunk_size=512)(params, images, labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spoil", type=int, default=10, help="labels to make wrong on purpose")
    parser.add_argument("--top", type=int, default=15, help="images to list")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    images, true_labels = load()
    if not (0 <= options.spoil <= len(images) and 1 <= options.top <= len(images)):
        parser.error(f"--spoil must be from 0, and --top from 1, to {len(images)}")
    labels, spoiled = true_labels.clone(), torch.randperm(len(images))[: options.spoil]
    labels[spoiled] = (labels[spoiled] + torch.randint(1, 10, spoiled.shape)) % 10

    model = fit(images, labels, epochs=6)
    norms, suspects = gradient_norms(model, images, labels).topk(options.top)
    print("image  label  network says  gradient norm")
    for i, norm in zip(suspects.tolist(), norms.tolist()):
        note = f"  spoiled; really {true_labels[i]}" if labels[i] != true_labels[i] else ""
        print(f"{i:5}  {labels[i]:5}  {model(images[i, None]).argmax():12}  {norm:13.1f}{note}")
    print(f"found {torch.isin(spoiled, suspects).sum()} of the {options.spoil} spoiled labels")


if __name__ == "__main__":
    main()
