"""A checkpoint's tensors, gathered into the matrices that they make up."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ckptsync.checkpoint.config import MAX_LAYERS, language_part, stated_count, stated_depth
from ckptsync.checkpoint.names import decoder_layer
from ckptsync.checkpoint.shards import FileTensor
from ckptsync.doctor.quantization import Precision, Quantization

FLOAT_NAMES = {"BF16", "F16", "F32", "F64"}

_ROLES = {
    **dict.fromkeys(["weight", "weight_packed", "qweight", "blocks"], "weight"),
    **dict.fromkeys(["weight_scale", "weight_scale_inv", "scale_inv", "scale", "scales", "qscale_weight"], "scale"),
    **dict.fromkeys(["weight_scale_2", "weight_global_scale"], "global_scale"),
    **dict.fromkeys(["input_scale", "activation_scale", "input_global_scale", "qscale_act"], "input_scale"),
}
# Experts that share a 3-D tensor have no module of their own, so an underscore stands for the dot.
_STACKED = re.compile(r"(.*\.experts\.(?:gate_up|gate|up|down)_proj)(?:_(\w+))?")
# vLLM knows Granite's stacks by the usual names, and an ignore list has to use those.
_GRANITE_STACKS = {"input_linear": "gate_up_proj", "output_linear": "down_proj"}
# MiMo's blocks start afresh for each kv head, and vLLM pads DeepSeek-V4's shared experts.
_OWN_LAYOUTS = (("mimo_v2", ".self_attn."), ("deepseek_v4", ".shared_experts."))


@dataclass(slots=True)
class StoredLayer:
    """One matrix of a checkpoint: its weight, its scales, and what the config says of it."""

    name: str
    weight: FileTensor | None = None
    scale: FileTensor | None = None
    global_scale: FileTensor | None = None
    input_scale: FileTensor | None = None
    precision: Precision | None = None  # what the config gives it, unless it is ignored
    ignored: bool = False
    own_layout: bool = False  # its model's loader cuts the scales by rules of its own
    served: bool = False  # in a layer of the language model proper: not in a vision tower, a head or an MTP layer

    @property
    def projection(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def stored(self) -> str:
        """The kind of its values: "float", "fp8" or "packed"."""
        assert self.weight
        if self.weight.dtype in FLOAT_NAMES:
            return "float"
        return "fp8" if self.weight.dtype.startswith("F8_") else "packed"

    @property
    def shape(self) -> tuple[int, ...] | None:
        """Rows and columns before any packing, if they are certain."""
        if not self.weight or len(self.weight.shape) != 2:
            return None
        if self.stored != "packed":
            return self.weight.shape
        slots = {"U8": 8, "I8": 8, "I32": 32, "F4": 4}.get(self.weight.dtype)
        width = self.precision and {"int8": 8, "int4": 4, "mxfp4": 4, "nvfp4": 4}.get(self.precision.weights)
        # GPTQ, AWQ and Quark's integers are packed the other way round.
        transposed = self.weight.dtype == "I32" and not self.weight.name.endswith("weight_packed")
        if not slots or not width or transposed:
            return None
        return self.weight.shape[0], self.weight.shape[1] * slots // width


class Dimensions:
    """The sizes that a config states for the language model."""

    def __init__(self, config: dict[str, Any]):
        self.config, self.depth = language_part(config), stated_depth(config)

    def count(self, *keys: str) -> int:
        """The value of the first of `keys` that states a positive count, or 0."""
        return next(filter(None, (stated_count(self.config, key) for key in keys)), 0)

    def kind(self, key: str, layer: int) -> Any:
        """The entry for `layer` in a list that has one for each."""
        kinds = self.config.get(key)
        return kinds[layer] if isinstance(kinds, list) and layer < len(kinds) else None

    def serves(self, name: str) -> bool:
        """Whether a name lies in a layer of the language model proper."""
        number = decoder_layer(name)
        return number is not None and number < (self.depth or MAX_LAYERS) and ".cross_attn." not in name


def gather(tensors: dict[str, FileTensor], quant: Quantization, dimensions: Dimensions) -> dict[str, StoredLayer]:
    """Sorts a checkpoint's tensors into layers, by the names of their modules."""
    layers: dict[str, StoredLayer] = {}
    for name, tensor in tensors.items():
        module, _, last = name.rpartition(".")
        if last not in _ROLES and (stacked := _STACKED.fullmatch(name)):
            module, last = stacked[1], stacked[2] or "weight"
        elif module.rpartition(".")[2] in _GRANITE_STACKS and _is_stack(tensors.get(f"{module}.weight")):
            parent, _, leaf = module.rpartition(".")
            module = f"{parent}.experts.{_GRANITE_STACKS[leaf]}"
        if role := _ROLES.get(last):
            setattr(layers.setdefault(module, StoredLayer(module)), role, tensor)
    for layer in layers.values():
        bare = layer.scale and not layer.scale.name.endswith(("weight_scale", "scale_inv"))
        if bare and (not layer.weight or layer.stored == "float"):  # norms and routers have a `scale` of their own
            layer.scale = None
    # A norm's weight is a vector.
    matrices = (each for each in layers.values() if each.scale or (each.weight and len(each.weight.shape) > 1))
    return {layer.name: _described(layer, quant, dimensions) for layer in matrices}


def _is_stack(weight: FileTensor | None) -> bool:
    return weight is not None and len(weight.shape) == 3


def _described(layer: StoredLayer, quant: Quantization, dimensions: Dimensions) -> StoredLayer:
    layer.precision, layer.ignored = quant.precision_of(layer.name), layer.name in quant.ignore
    layer.served = dimensions.serves(layer.name)
    model = str(dimensions.config.get("model_type"))
    layer.own_layout = any(model.startswith(kind) and part in layer.name for kind, part in _OWN_LAYOUTS)
    return layer


def implied(quant: Quantization, dimensions: Dimensions) -> dict[str, StoredLayer]:
    """The quantized projections that the usual architectures have, for a config that comes without weights."""
    layers, lists_shared = {}, any(re.search(r"shared?_expert(?!_gate)", entry) for entry in quant.ignore.entries)
    for number in range(dimensions.depth):
        for module, shape in _usual_shapes(dimensions, number):
            name = f"model.layers.{number}.{module}"
            layer = _described(StoredLayer(name, FileTensor(f"{name}.weight", "F8_E4M3", shape)), quant, dimensions)
            # The names are a guess.
            layer.ignored = quant.ignore.may_mean(name) or (lists_shared and ".shared_" in name)
            if layer.precision and all(shape):
                layers[name] = layer
    return layers


def _usual_shapes(dimensions: Dimensions, number: int) -> Iterator[tuple[str, tuple[int, int]]]:
    """The projections of the layer with that number. One that the model lacks has a size of 0."""
    get, config = dimensions.count, dimensions.config
    hidden, heads = get("hidden_size"), get("num_attention_heads")
    if heads and get("kv_lora_rank"):
        rope, nope, rank = get("qk_rope_head_dim"), get("qk_nope_head_dim"), get("q_lora_rank")
        yield "self_attn.q_a_proj", (rank, hidden)
        yield "self_attn.q_b_proj" if rank else "self_attn.q_proj", (heads * (rope + nope), rank or hidden)
        yield "self_attn.kv_a_proj_with_mqa", (get("kv_lora_rank") + rope, hidden)
        yield "self_attn.kv_b_proj", (heads * (nope + get("v_head_dim")), get("kv_lora_rank"))
        yield "self_attn.o_proj", (hidden, heads * get("v_head_dim"))
    elif heads and dimensions.kind("layer_types", number) in (None, "full_attention", "sliding_attention"):
        size = get("head_dim") or hidden // heads
        yield "self_attn.q_proj", (heads * size, hidden)
        yield "self_attn.o_proj", (hidden, heads * size)
        if not (config.get("attention_k_eq_v") or get("num_kv_shared_layers")):  # some layers have no k or v
            for part in "kv":
                yield f"self_attn.{part}_proj", ((get("num_key_value_heads") or heads) * size, hidden)

    dense_layers = config.get("mlp_only_layers")
    dense = number < get("first_k_dense_replace") or dimensions.kind("mlp_layer_types", number) == "dense"
    dense = dense or (isinstance(dense_layers, list) and number in dense_layers)
    widths = {"mlp": get("intermediate_size")}
    if not dense and get("num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts") > 1:
        width = get("moe_intermediate_size", "intermediate_size")
        widths = {
            "mlp.experts.0": width,
            "mlp.shared_expert": get("shared_expert_intermediate_size"),
            "mlp.shared_experts": get("moe_shared_expert_intermediate_size") or get("n_shared_experts") * width,
        }
    gated = "relu2" not in (config.get("hidden_act"), config.get("mlp_hidden_act"))
    for module, width in widths.items():
        if gated:
            yield f"{module}.gate_proj", (width, hidden)
        yield f"{module}.up_proj", (width, hidden)
        yield f"{module}.down_proj", (hidden, width)
