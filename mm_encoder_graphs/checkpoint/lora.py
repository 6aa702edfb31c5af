"""Merge a peft LoRA adapter into the tower. peft does the arithmetic, on transformers' modules."""

from __future__ import annotations

import dataclasses
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..adapters.base import Adapter
from ..errors import CheckpointError
from .files import LORA_CONFIG, Folder, open_files, open_safetensors
from .weights import TowerWeights, has_weights

_WEIGHTS, _PEFT_PREFIX = "adapter_model.safetensors", "base_model.model."
_TOWER_MODULE = re.compile(
    r"(^|\.)(visual|vision_model|vision_tower|connector|multi_modal_projector)\."
)
# Any other initialisation changed the base weights by data or by chance, which cannot be repeated.
_REPEATABLE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora", "pissa", "olora")
# The first two depend on the input. With the last, peft imports a module that the file names.
_UNMERGEABLE = ("alora_invocation_tokens", "arrow_config", "monteclora_config", "megatron_config")
_OF_LANGUAGE_MODEL = ("trainable_token_indices", "layer_replication", "ensure_weight_tying")


def weights_folder(files: Folder) -> Folder:
    """`files`, or the base of an adapter that lies there alone."""
    return _base_of(files) if files.has(LORA_CONFIG) and not has_weights(files) else files


def _base_of(files: Folder, download: bool = True) -> Folder:
    """The checkpoint that the adapter in `files` names as its base."""
    config = files.read_json(LORA_CONFIG) or {}
    name = config.get("base_model_name_or_path")
    try:
        if not name or not isinstance(name, str):
            raise CheckpointError("it names none; name a folder or a repository")
        base = open_files(name, config.get("revision"), as_recorded=True, download=download)
        if base.has(LORA_CONFIG) and not has_weights(base):
            raise CheckpointError(f"{name} is only an adapter itself; name a model with weights")
    except CheckpointError as error:
        where = f"base_model_name_or_path in {LORA_CONFIG} of {files.name}"
        raise CheckpointError(f"{where} is not usable: {error}") from None
    return base


def _mount(root: nn.Module, path: str, module: nn.Module) -> None:
    *parents, name = path.split(".")
    for parent in parents:
        if not hasattr(root, parent):
            root.add_module(parent, nn.Module())
        root = root.get_submodule(parent)
    root.add_module(name, module)


class Lora:
    """The tower's part of the adapter in `files`. It is checked without taking memory."""

    def __init__(self, files: Folder, adapter: Adapter, stored: TowerWeights) -> None:
        self._files, self._adapter, self._stored = files, adapter, stored
        self._config = files.read_json(LORA_CONFIG) or {}
        self._keys: list[str] = []
        if (path := files.fetch(_WEIGHTS)) is None:
            if files.has(LORA_CONFIG):
                files.raise_if_unreachable(_WEIGHTS)
                raise self._refusal(
                    "adapter_model.bin is pickled, and never loaded; convert it to safetensors"
                    if files.has("adapter_model.bin")
                    else f"{LORA_CONFIG} has no {_WEIGHTS} beside it; add one or remove the other"
                )
            return
        self._path = path
        with open_safetensors(path) as shard:
            self._keys, self._prefix = self._find_tower(shard.keys())
            shapes = {key: shard.get_slice(key).get_shape() for key in self._keys}
        if self.touches_tower:
            self._check_config()
            with torch.device("meta"):
                tensors = {key: torch.empty(shape) for key, shape in shapes.items()}
            self._merge(adapter.stock_skeleton("eager").float(), tensors)

    @property
    def touches_tower(self) -> bool:
        return bool(self._keys)

    def merged_into(self, weights: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        """The result is in fp32, so that it is rounded only once, to the encoder's dtype."""
        copies = ((name, weight.to(torch.float32, copy=True)) for name, weight in weights)
        stock = self._adapter.stock_with(copies, "eager")
        with open_safetensors(self._path) as shard:
            merged = self._merge(stock, {key: shard.get_tensor(key) for key in self._keys})
        for name, weight in merged.items():
            if not weight.isfinite().all():
                raise self._refusal(f"it puts NaN or infinity into {name}; use an earlier save")
        return merged

    def is_already_merged(self) -> bool:
        """Whether the weights beside the adapter hold it, which only its base can tell.

        Without a base the answer is no, as in transformers. A local folder downloads none.
        """
        files, base = self._files, None
        try:
            base = _base_of(files, download=files.hub is not None)
            if base.folder.resolve() == files.folder.resolve():
                return False
            before = dict(TowerWeights(base, self._adapter).read())
        except CheckpointError as error:
            if base is None or files.hub is None:
                return False
            raise CheckpointError(
                f"only its base tells whether the weights of {files.name} hold its adapter: {error}"
            ) from None
        after = self.merged_into(before.items())
        to_before = to_after = 0.0
        for name, weight in self._stored.read():
            to_before += float(weight.float().dist(before[name].to(weight.dtype).float())) ** 2
            to_after += float(weight.float().dist(after[name].to(weight.dtype).float())) ** 2
        return to_after < to_before / 2

    def _find_tower(self, keys: Iterable[str]) -> tuple[list[str], str]:
        """The tower's keys, and its path in the model on which the adapter was trained."""
        layers = {name.rpartition(".")[0] for name in self._adapter.weight_shapes()}
        layers |= {layer.removeprefix("vision_model.") for layer in layers}
        known = re.compile(rf"(|.*?\.)(?:{'|'.join(map(re.escape, layers))})\.")
        # SigLIP's text tower has the same layers, so only its path or its class tells it apart.
        model_class = str((self._config.get("auto_mapping") or {}).get("base_model_class"))
        tower_keys, prefixes = [], set()
        for key in keys:
            name = self._adapter.renamed(key.removeprefix(_PEFT_PREFIX))
            if "text_model." in name or model_class.endswith("TextModel"):
                continue
            if match := known.match(name):
                prefixes.add(match[1])
            if match or _TOWER_MODULE.search(name) or name.startswith(self._adapter.name_starts):
                tower_keys.append(key)
        has_twin = any(key.startswith("text_model.encoder.") for key in self._stored.shard_of)
        if has_twin and "" in prefixes and "Vision" not in model_class:
            raise self._refusal(
                "nothing says whether it is for the vision or the text tower; "
                "merge it with peft and pass the result"
            )
        return tower_keys, min(prefixes, key=len, default="")

    def _check_config(self) -> None:
        config = self._config
        if not self._files.has(LORA_CONFIG):
            self._files.raise_if_unreachable(LORA_CONFIG)
            raise self._refusal(f"{_WEIGHTS} has no {LORA_CONFIG}; add one or remove the other")
        if (kind := config.get("peft_type")) != "LORA":
            raise self._refusal(f"its peft_type is {kind}; merge it with peft and pass the result")
        if (start := config.get("init_lora_weights", True)) not in _REPEATABLE:
            raise self._refusal(
                f"init_lora_weights={start!r} changed the base weights in a way that cannot be "
                "repeated; save the merged model from the process that trained it"
            )
        for option in filter(config.get, _UNMERGEABLE):
            raise self._refusal(f"it sets {option}; use the model in transformers")

    def _peft_config(self, peft: Any) -> Any:
        known = {field.name for field in dataclasses.fields(peft.LoraConfig)}
        # A newer peft writes all of its options, and leaves those that are off empty.
        if unknown := [key for key, value in self._config.items() if value and key not in known]:
            raise ValueError(f"peft {peft.__version__} does not know {unknown[0]}; upgrade peft")
        known -= {"task_type", "runtime_config", *_OF_LANGUAGE_MODEL}
        if not any(".lora_" in key for key in self._keys):  # only saved modules or biases
            return peft.LoraConfig(
                target_modules=peft.utils.constants.DUMMY_TARGET_MODULES,
                modules_to_save=self._config.get("modules_to_save"),
            )
        fields = {key: self._config[key] for key in known & self._config.keys()}
        # peft corrects for the faults of old releases, which recorded no version.
        return peft.LoraConfig(**{"peft_version": "0.17.0"} | fields)

    def _merge(self, stock: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        try:
            import peft
        except ImportError:
            raise self._refusal("it needs peft; pip install 'mm-encoder-graphs[lora]'") from None

        # The config's patterns match whole paths, so the tower gets the path that it had.
        model, paths = nn.Module(), {}
        for old, new in self._adapter.old_names.items():
            if any(old in key for key in self._keys):
                paths[new.removesuffix(".")] = old.removesuffix(".")
        for name, child in stock.named_children():
            _mount(model, self._prefix + paths.get(name, name), child)
        tensors = {_PEFT_PREFIX + key.removeprefix(_PEFT_PREFIX): x for key, x in tensors.items()}
        device = next(stock.parameters()).device
        try:
            # peft draws initial values, and warns of patterns that are for the language model.
            with torch.random.fork_rng([]), warnings.catch_warnings(), device, torch.no_grad():
                warnings.simplefilter("ignore")
                config = self._peft_config(peft)
                if is_trial := device.type == "meta":
                    config.init_lora_weights = True
                wrapped = peft.PeftModel(model, config)
                loaded: Any = peft.set_peft_model_state_dict(wrapped, tensors)
                if surplus := loaded.unexpected_keys:
                    raise ValueError(f"{surplus[0]} has no place in the tower")
                if missing := [key for key in loaded.missing_keys if ".lora_" in key]:
                    raise ValueError(f"{_WEIGHTS} lacks {missing[0].replace('.default', '')}")
                merged = {} if is_trial else wrapped.merge_and_unload().state_dict()
        except KeyError as error:
            raise self._refusal(f"{_WEIGHTS} lacks {error}") from None
        except Exception as error:  # peft and torch raise many kinds
            raise self._refusal(" ".join(str(error).split())[:400]) from None
        names = {key: self._adapter.weight_name(key.removeprefix(self._prefix)) for key in merged}
        return {name: merged[key] for key, name in names.items() if name}

    def _refusal(self, cause: str) -> CheckpointError:
        return CheckpointError(f"the adapter in {self._files.name} cannot be merged: {cause}")
