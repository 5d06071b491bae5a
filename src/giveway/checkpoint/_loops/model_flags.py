"""This module saves what is frozen in a model, which its state dict leaves out."""

from collections.abc import Iterator

from torch import nn

SavedFlags = dict[tuple[str, str], bool]

_MODULE_FLAGS = ("training", "track_running_stats")


class ModelFlags:
    """These are the layers that training has frozen, unfrozen or put in another mode."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._first = {(id(owner), flag): getattr(owner, flag) for _, owner, flag in self._flags()}

    def state(self) -> SavedFlags:
        return {
            (path, flag): getattr(owner, flag)
            for path, owner, flag in self._flags()
            if getattr(owner, flag) != self._first.get((id(owner), flag))
        }

    def restore(self, saved: SavedFlags) -> None:
        for path, owner, flag in self._flags():
            if (path, flag) in saved:
                setattr(owner, flag, saved[path, flag])

    def _flags(self) -> Iterator[tuple[str, object, str]]:
        for path, parameter in self._model.named_parameters():
            yield path, parameter, "requires_grad"
        for path, module in self._model.named_modules():
            for flag in _MODULE_FLAGS:
                if flag in vars(module):
                    yield path, module, flag
