"""`functionalize`: a level over PyTorch's Functionalize pass."""

from collections.abc import Callable
from typing import Any, Literal

from torch import Tensor

from torchext.core import trees
from torchext.core.compiler import transform
from torchext.core.native import C
from torchext.core.scopes import check_choice
from torchext.core.transformed import Transformed, overlapping
from torchext.transforms import subclasses
from torchext.transforms.lazy_inputs import built, map_leaf

Removal = Literal["mutations", "mutations_and_views"]


def functionalize(func: Callable[..., Any], *, remove: Removal = "mutations") -> Callable[..., Any]:
    """Returns a function that computes the same with no in-place operators, or with no views too.

    Whatever `func` does to its arguments is repeated on the caller's tensors at the end. Writes to
    tensors that it reaches in other ways stay as they are.
    """
    return Functionalized(func, remove)


class Functionalized(Transformed):
    def __init__(self, func: Callable[..., Any], remove: Removal) -> None:
        super().__init__("functionalize", func)
        check_choice("functionalize", "remove", remove, ("mutations", "mutations_and_views"))
        self._keep_views = remove == "mutations"

    @transform
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        level = C.FunctionalizeLevel(self._keep_views)
        inputs: dict[int, tuple[Tensor, Tensor]] = {}

        def wrap(tensor: Any) -> Any:
            if not isinstance(tensor, Tensor):
                return tensor
            if id(tensor) not in inputs:
                inputs[id(tensor)] = tensor, level.wrap_input(tensor, None)
            return inputs[id(tensor)][1]

        def peel(tensor: Tensor) -> Tensor:
            C.check_history(level, tensor)
            return subclasses.like(tensor, level.peel(tensor)[0], peel)

        leaves, structure = trees.flatten((args, kwargs))
        wrapped_leaves = [map_leaf(leaf, wrap) for leaf in leaves]
        result = built(level.run(self._func, *trees.unflatten(structure, wrapped_leaves)))
        # Outputs first: one that is a view of an input is read from that input's old data.
        output = trees.map_tensors(peel, result)
        changed = [pair for pair in inputs.values() if level.has_changed(pair[1], pair[0])]
        shared = overlapping(tensor for tensor, _ in inputs.values()) if changed else ()
        for tensor, _ in changed:
            if id(tensor) in shared:
                raise RuntimeError(
                    "functionalize: the function writes to an argument that shares memory with "
                    "another argument, which would not see the write. Pass their common base and "
                    "take the views inside the function, or pass a clone()."
                )
        for tensor, wrapped in changed:
            level.write_back(wrapped, tensor)
        return output
