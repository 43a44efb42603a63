"""Finds the training images that are most responsible for a prediction, and draws them.

    python examples/influence.py [influence.png]

A step of SGD on one image changes another's loss by the inner product of their gradients. Summed
over some checkpoints, that is TracIn, by Pruthi, Liu, Kale and Sundararajan. Needs `matplotlib`.
"""

import sys

import digits
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

import torchext

QUERIES, SHOWN = 6, 5


def train(model: torch.nn.Module, images: Tensor, labels: Tensor) -> list[dict[str, Tensor]]:
    """Returns a checkpoint from every second epoch."""
    optimizer, checkpoints = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), []
    for _ in range(10):
        for batch in torch.randperm(len(images)).split(64):
            optimizer.zero_grad()
            F.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        checkpoints.append({name: p.detach().clone() for name, p in model.named_parameters()})
    return checkpoints[1::2]


def draw(rows: list[list[tuple[Tensor, str]]], path: str) -> None:
    figure = Figure(figsize=(1.1 * len(rows[0]), 1.3 * len(rows)), layout="constrained")
    figure.suptitle(
        f"A test image, the {SHOWN} training images that did most for its prediction, and the "
        f"{SHOWN} that did most against it"
    )
    colours = ["Greys"] + ["Blues"] * SHOWN + ["Reds"] * SHOWN
    for row, cells in zip(rows, figure.subplots(len(rows), len(colours))):
        for (image, title), axes, colour in zip(row, cells, colours):
            axes.imshow(image[0], cmap=colour)
            axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(path)


def main(path: str = "influence.png") -> None:
    torch.manual_seed(0)
    images, labels, test_images, _ = digits.load_split()
    model = digits.small_cnn()
    checkpoints = train(model, images, labels)
    # The predictions that the model is least sure of.
    confidence, predictions = model(test_images).detach().softmax(1).max(1)
    unsure = confidence.argsort()[:QUERIES]
    queries, predictions = test_images[unsure], predictions[unsure]

    def loss(params: dict[str, Tensor], image: Tensor, label: Tensor) -> Tensor:
        return F.cross_entropy(torchext.functional_call(model, params, (image[None],))[0], label)

    grads = torchext.example_grads(loss, in_dims=(None, 0, 0))
    influence = sum(
        grads(params, queries, predictions).gram(grads(params, images, labels))
        for params in checkpoints
    )

    helpful, harmful = (influence.topk(SHOWN, largest=x).indices for x in (True, False))
    for name, chosen in (("helpful", helpful), ("harmful", harmful)):
        share = (labels[chosen] == predictions[:, None]).float().mean()
        print(f"{share:.0%} of the most {name} images have the predicted label")
    rows = [
        [(query, f"is it {prediction}?"), *((images[i], str(labels[i].item())) for i in found)]
        for query, prediction, found in zip(queries, predictions, torch.cat([helpful, harmful], 1))
    ]
    draw(rows, path)
    print(f"drew them in {path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
