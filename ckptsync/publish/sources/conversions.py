"""How transformers 5 turns a model in memory back into its checkpoint, by the model's own table."""

import sys
import weakref
from collections.abc import Mapping
from typing import Any

from torch import nn

_SPLIT_EXPERTS = (["Chunk", "SplitModulelist"], ["SplitModulelist"])


class Conversions:
    def __init__(self, transforms: list[Any]) -> None:
        # Those that a quantizer added cannot be reversed. They make FP8 tensors, which are checked as such.
        backward = [one.reverse_transform() for one in reversed(transforms) if one.quantization_operation is None]
        self._converters = [one for one in backward if hasattr(one, "operations")]
        self._renamings = [one for one in backward if not hasattr(one, "operations")]
        self._saved: dict[str, tuple[str, bool]] = {}

    def saved(self, name: str, shape: tuple[int, ...]) -> tuple[str, bool]:
        """The name in the checkpoint, and whether the values are rearranged there. Fused experts stay fused."""
        if name not in self._saved:
            saved, converted = self._converted(name, shape)
            for renaming in self._renamings:
                saved, _ = renaming.rename_source_key(saved)
            self._saved[name] = saved, converted
        return self._saved[name]

    def _converted(self, name: str, shape: tuple[int, ...]) -> tuple[str, bool]:
        for converter in self._converters:
            saved, matched = converter.rename_source_key(name)
            if matched is None:
                continue
            steps = converter.operations
            kinds = [type(step).__name__ for step in steps]
            if kinds in _SPLIT_EXPERTS:
                return name, False
            # transformers takes some checkpoints either way round. The shape check tells, unless it is square.
            oblong = kinds == ["Transpose"] and shape[steps[0].dim0] != shape[steps[0].dim1]
            return saved, not oblong
        return name, False


_tables: weakref.WeakKeyDictionary[nn.Module, Conversions] = weakref.WeakKeyDictionary()


def find_conversions(modules: Mapping[str, nn.Module]) -> tuple[str, Conversions | None]:
    """The path and the table of the outermost transformers model."""
    library = sys.modules.get("transformers.modeling_utils")
    if library and "transformers.conversion_mapping" in sys.modules:  # earlier versions save names as they are
        for path, model in modules.items():
            if isinstance(model, library.PreTrainedModel):
                if model not in _tables:
                    _tables[model] = Conversions(_transforms(model))
                return path, _tables[model]
    return "", None


def _transforms(model: nn.Module) -> list[Any]:
    if (used_in_loading := getattr(model, "_weight_conversions", None)) is not None:
        return used_in_loading
    mapping = sys.modules["transformers.conversion_mapping"].get_model_conversion_mapping(model, add_legacy=False)
    return [one for one in mapping if type(one).__name__ != "PrefixChange"]  # as save_pretrained leaves them out
