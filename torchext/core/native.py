"""The compiled extension, as `C`, with each layer's dispatch keys claimed."""

from typing import TYPE_CHECKING

from torchext.build import load
from torchext.core import call_site

if TYPE_CHECKING:
    from torchext import _C as C
else:
    C = load()

C.connect_core(call_site.find, call_site.warn_at)

_refusals: dict[str, str] = {}
for _layer in ("transforms", "autocast", "fallback"):
    try:
        getattr(C, f"install_{_layer}")()
    except RuntimeError as error:
        _refusals[_layer] = str(error)


def holds(layer: str) -> bool:
    return layer not in _refusals


def require(layer: str) -> None:
    """Raises if another library held one of the layer's keys when we loaded."""
    if layer in _refusals:
        raise RuntimeError(_refusals[layer])
