"""Ways to make one layer of a model something that no patch can follow."""

import torch


def _after_kernel(model, more):
    layer = model.model.layers[0].self_attn.o_proj
    method = layer.quant_method

    def post_process(layer):
        type(method).process_weights_after_loading(method, layer)
        more(layer)

    method.process_weights_after_loading = post_process


def sort_rows(model):
    """Where a byte goes depends on the values."""

    def sort(layer):
        codes = layer.weight.data.view(torch.uint8)
        codes.copy_(codes.sort(dim=1).values)

    _after_kernel(model, sort)


def derive_sums(model):
    def derive(layer):
        sums = layer.weight.float().sum(1)
        vars(layer).setdefault("row_sums", sums).copy_(sums)

    _after_kernel(model, derive)


def hook_on_a_norm(model):
    """Running it twice on the same weights would be wrong."""
    norm = model.model.norm
    norm.process_weights_after_loading = lambda: norm.weight.data.add_(1)


def hook_that_strays(model):
    other = model.model.layers[0].input_layernorm.weight
    model.model.norm.process_weights_after_loading = lambda: other.data.add_(1)


def hook_on_the_model(model):
    model.process_weights_after_loading = lambda: None
