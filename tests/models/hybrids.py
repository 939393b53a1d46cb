"""Tiny models with recurrent layers, and an image for those that see."""

import numpy as np
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.models.families import TEXT, Family
from tests.support import witness
from tests.support.engines import PROMPT

MARKS = dict(vision_start="vision_start", vision_end="vision_end", image="image_pad", video="video_pad")
MARK_IDS = {name: 500 + number for number, name in enumerate(MARKS)}
IMAGE_TOKENS = 8 * 10


def save_processor(folder):
    """Qwen's, with a word for each token."""
    marks = [f"<|{text}|>" for text in MARKS.values()]
    words = [*(f"w{number}" for number in range(500)), *marks]
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(marks)
    sizes = dict(patch_size=4, size=dict(shortest_edge=8 * 8, longest_edge=96 * 96))
    transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(**sizes),
        video_processor=transformers.Qwen3VLVideoProcessor(**sizes),
        tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="w2", pad_token="w0"),
    ).save_pretrained(folder)


def image():
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 80, 3), dtype=np.uint8))


def image_prompt(before=PROMPT[:20], after=PROMPT[20:70]):
    tokens = [*before, MARK_IDS["vision_start"], MARK_IDS["image"], MARK_IDS["vision_end"], *after]
    return {"prompt_token_ids": tokens, "multi_modal_data": {"image": image()}}


class Witness(witness.Witness):
    def skips_for_flashinfer(self):
        """The BF16 form of Mamba-2's `D` that vLLM caches for FlashInfer. It follows a sync only because it is a view.

        Between calls it is kept out of sight of the address check, which began before it was made.
        """
        [layer] = (layer for layer in self.get_model().modules() if hasattr(layer, "D_bf16"))
        layer.D_bf16_cache = getattr(self, "skips", None)
        self.skips, layer.D_bf16_cache = layer.D_bf16(), None
        return self.skips.tolist()


DELTA_NET = TEXT | dict(
    layer_types=["linear_attention", "full_attention"],
    linear_num_key_heads=4,
    linear_num_value_heads=8,
    linear_key_head_dim=64,
    linear_value_head_dim=32,
)
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=256, shared_expert_intermediate_size=256)
ROPE = dict(rope_type="default", partial_rotary_factor=0.25, mrope_section=[6, 5, 5], mrope_interleaved=True)
VISION = dict(
    depth=1,
    hidden_size=128,
    intermediate_size=128,
    num_heads=2,
    out_hidden_size=TEXT["hidden_size"],
    patch_size=4,
    num_position_embeddings=36,
)
MAMBA = {name: value for name, value in TEXT.items() if name != "num_hidden_layers"} | dict(
    hybrid_override_pattern="ME*-",
    mamba_num_heads=16,  # as in the releases, the rows of `in_proj` end within a block, so it stays in BF16
    mamba_head_dim=16,
    n_groups=2,
    ssm_state_size=128,
    chunk_size=32,
    n_routed_experts=4,
    moe_intermediate_size=256,
    moe_shared_expert_intermediate_size=256,
)
LARGE = (".in_proj_qkvz.weight", ".out_proj.weight", ".o_proj.weight")


def seeing(model_type, text, in_fp8, rope=ROPE, **vision):
    """As Qwen releases them."""
    settings = dict(text_config=text | dict(rope_parameters=rope), vision_config=VISION | vision)
    settings |= {f"{name}_token_id": token for name, token in MARK_IDS.items()}
    args = dict(skip_tokenizer_init=False, limit_mm_per_prompt=dict(image=1, video=0))
    return Family(model_type, settings, in_fp8, args, save_processor)


QWEN3_5 = seeing("qwen3_5", DELTA_NET, (*LARGE, ".down_proj.weight"))
QWEN3_5_MOE = seeing("qwen3_5_moe", DELTA_NET | EXPERTS, (*LARGE, ".w13_weight"))
QWEN3_NEXT = Family("qwen3_next", DELTA_NET | EXPERTS, (*LARGE, ".w13_weight"))
NEMOTRON_H = Family(
    "nemotron_h",
    MAMBA,
    (".out_proj.weight", ".o_proj.weight", ".w13_weight"),
    dict(worker_extension_cls="tests.models.hybrids.Witness"),
)
NEMOTRON_H_IN_WHOLE_BLOCKS = NEMOTRON_H._replace(
    settings=MAMBA | dict(mamba_num_heads=128, mamba_head_dim=2, hybrid_override_pattern="M*E"),
    in_fp8=(".in_proj.weight", *NEMOTRON_H.in_fp8),
)
