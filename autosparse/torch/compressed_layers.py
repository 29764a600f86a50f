"""Giving a module a compressed weight, saving and loading that, and taking it away again."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch

from autosparse.errors import InputError
from autosparse.torch import masks, packed_state
from autosparse.torch.layer_calls import DTYPES
from autosparse.torch.layer_kernels import Rounded
from autosparse.torch.packed_weight import PackedWeight, Store, parameter_for

Owner = tuple[Any, str]  # a module, and its name for a parameter

_SAVES_DENSE = ContextVar("saves_dense", default=False)
_last_saved: weakref.WeakKeyDictionary[Store, weakref.ref[Any]] = weakref.WeakKeyDictionary()


@dataclass
class Slot:
    """One weight of a module that `compress` has seen. It is the module's hook for saving and loading that.

    A weight that was left dense has one too, so that a model which is not pruned can load one that is.
    """

    name: str
    precision: str | None
    tied_to: Owner | None  # the first holder of the same parameter, if that is another
    follows: bool  # whether it has that parameter as it is, with no mask and no entry of its own
    mask_kind: str | None = None

    @classmethod
    def added_to(cls, module: Any, name: str, precision: str | None, tied_to: Owner | None) -> Slot:
        slot = cls(name, precision, tied_to, bool(tied_to) and name in module._parameters)
        module._register_state_dict_hook(slot.save)
        module.register_load_state_dict_pre_hook(slot.load)
        vars(module)["autosparse_slots"] = {**slots_of(module), name: slot}
        return slot

    def fill(self, module: Any, weight: Any) -> None:
        self.mask_kind = masks.remove_mask(module, self.name) or self.mask_kind
        module._parameters[self.name] = weight

    @property
    def tied_weight(self) -> Any:
        return self.tied_to and self.tied_to[0]._parameters.get(self.tied_to[1])

    def save(self, module: Any, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        key, store = prefix + self.name, store_of(module, self.name)
        if not store:
            self._save_masked(module, state, prefix)
        elif self.follows and _is_in(state, store):
            del state[key]
        else:
            if store.exact is not None or _SAVES_DENSE.get():
                state[key] = store.dense().clone()  # since nothing may write it
            else:
                keys = packed_state.keys_for(key)
                state |= {keys[name]: value for name, value in packed_state.to_state(store.rounded()).items()}
            _last_saved[store] = weakref.ref(state[key])

    def _save_masked(self, module: Any, state: dict[str, Any], prefix: str) -> None:
        """torch saves a sparsifier's weight without its mask, and `from_pretrained` reads no masks at all."""
        weight, mask = masks.weight_and_mask(module, self.name)
        key, sparsifier_keys = prefix + self.name, masks.sparsifier_keys(module, self.name, prefix)
        if weight is None or mask is None or not (sparsifier_keys or _SAVES_DENSE.get()):
            return
        for at in sparsifier_keys or (f"{key}_orig", f"{key}_mask"):
            state.pop(at, None)
        if self.tied_to and not _SAVES_DENSE.get():  # its zeros must not be loaded into the other holder
            state |= {f"{key}_orig": weight.detach(), f"{key}_mask": mask}
        else:
            state[key] = masks.masked(weight, mask).detach()

    def load(self, module: Any, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """Load the weight, and leave torch a copy onto itself to do."""
        key, errors, store = prefix + self.name, others[-1], store_of(module, self.name)
        keys, sparsifier_keys = packed_state.keys_for(key), masks.sparsifier_keys(module, self.name, prefix)
        try:
            if keys["version"] in state:
                self._load_packed(module, {name: state.pop(at) for name, at in keys.items() if at in state})
            elif key in state and sparsifier_keys:
                weight = state.pop(key)
                state |= {sparsifier_keys.weight: weight, sparsifier_keys.mask: weight != 0}
                return
            elif store and key in state:
                _load_dense(store, state[key])
                self.follows &= self.tied_weight is module._parameters[self.name]
            elif f"{key}_mask" in state and f"{key}_orig" in state:  # a masked layer that was left dense
                if sparsifier_keys:
                    state[sparsifier_keys.weight] = state.pop(f"{key}_orig")
                    state[sparsifier_keys.mask] = state.pop(f"{key}_mask")
                elif not store:
                    self._load_mask(module, state[f"{key}_orig"], state[f"{key}_mask"])
                return
            elif key not in state and self.follows:  # the first holder may have been packed just now
                module._parameters[self.name] = self.tied_weight
            else:
                return
        except InputError as error:
            errors.append(f"{key} cannot be loaded: {error}")
        state[key] = getattr(module, self.name)

    @torch.no_grad()
    def _load_mask(self, module: Any, unmasked: Any, mask: Any) -> None:
        """Prune a layer that has no mask yet, so that torch finds a place for both entries."""
        weight = module._parameters.get(self.name)
        if weight is not None and weight.shape == unmasked.shape == mask.shape:
            weight.copy_(unmasked)  # first, since attention never has its `out_proj` mask it again
            masks.add_mask(module, self.name, mask.to(weight.device), "prune")
            self.follows = False

    def _load_packed(self, module: Any, fields: dict[str, Any]) -> None:
        existing = store_of(module, self.name)
        if not existing and (reason := masks.reason_not_to_pack(module, self.name, DTYPES)):
            raise InputError(reason)
        store = existing or new_store(module, self.name, self.precision)
        if store.exact is not None or self.follows:  # in the saved model, the weight was this layer's alone
            store, self.follows = replace(store, exact=None, product=None), False
        weight = packed_state.from_state(fields, store.shape, self.precision)
        store.pack(weight if self.precision == "int8" else Rounded.of(weight.to(store.dtype), self.precision))
        if store is not existing:
            self.fill(module, parameter_for(store))


def _is_in(state: dict[str, Any], store: Store) -> bool:
    """Return whether another holder of the weight has saved it in this `state_dict`."""
    saved = _last_saved[store]() if store in _last_saved else None
    return saved is not None and any(tensor is saved for tensor in state.values())


@contextmanager
def saving_dense() -> Iterator[None]:
    """In this block, a `state_dict` has the dense weights that the packed ones stand for."""
    token = _SAVES_DENSE.set(True)
    try:
        yield
    finally:
        _SAVES_DENSE.reset(token)


def _load_dense(store: Store, dense: Any) -> None:
    if store.exact is None:
        raise InputError(
            "the layer is compressed and the weight is not; call autosparse.torch.restore(model) first"
        )
    if dense.shape != store.exact.shape:
        raise InputError(f"its shape is {list(dense.shape)}, and the layer's {list(store.exact.shape)}")
    store.exact = torch.empty_like(store.exact).copy_(dense.detach())
    store.pack(store.rounded())


def new_store(module: Any, name: str, precision: str | None) -> Store:
    """Return an empty store for one of the module's weights."""
    weight, inputs_first = masks.weight_and_mask(module, name)[0], masks.is_gpt2_layer(module)
    shape = tuple(weight.shape)[:: -1 if inputs_first else 1]
    return Store(shape, weight.dtype, precision, inputs_first, weight.requires_grad)


def store_of(module: Any, name: str) -> Store | None:
    weight = module._parameters.get(name)
    return weight.store if isinstance(weight, PackedWeight) else None


def slots_of(module: Any) -> dict[str, Slot]:
    return vars(module).get("autosparse_slots", {})


def _is_made_of(store: Store, weight: Any, mask: Any) -> bool:
    """Return whether packing this masked weight would give the store's values. After loading it may not."""
    if weight is None:
        return False
    ours, theirs = store.rounded(), replace(store, exact=masks.masked(weight, mask)).rounded()
    return torch.equal(ours.to(store.dtype), theirs.to(store.dtype))


def decompress(model: Any) -> None:
    """Give each compressed weight's modules one new, dense parameter, with a mask if it had one."""
    parameter_of = functools.cache(
        lambda store: torch.nn.Parameter(store.dense().clone(), store.was_trainable)
    )
    # Any module may hold one by now: pruning again, for one, moves it to another name.
    held = [
        (m, name, store) for m in model.modules() for name in m._parameters if (store := store_of(m, name))
    ]
    for module, name, store in held:
        module._parameters[name] = parameter_of(store)
    for module, name, store in held:
        if (slot := slots_of(module).get(name)) and slot.mask_kind:
            mask = parameter_of(store) != 0
            if _is_made_of(store, slot.tied_weight, mask):
                module._parameters[name] = slot.tied_weight
            masks.add_mask(module, name, mask, slot.mask_kind)
    for module in model.modules():
        vars(module).pop("autosparse_slots", None)
        for hooks in (module._state_dict_hooks, module._load_state_dict_pre_hooks):
            for key, hook in list(hooks.items()):
                if isinstance(getattr(getattr(hook, "hook", hook), "__self__", None), Slot):
                    del hooks[key]
