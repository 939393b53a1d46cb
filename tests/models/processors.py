"""Processors for tiny models that see. Marks are the tokens from 500 on, and the first asks for an image."""

import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from ckptsync.selftest.engine import greedy, logprobs_of

SIDE = 56  # of an image


def _tokenizer(marks, **roles):
    words = [*(f"w{number}" for number in range(500)), *marks]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "removed")
    tokenizer.add_special_tokens([mark for mark in marks if mark.strip()])
    tokens = dict(pad_token="w0", bos_token="w1", eos_token="w2", extra_special_tokens=roles)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **tokens)


def save_gemma_3(folder):
    roles = dict(boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>")
    tokenizer = _tokenizer([*roles.values(), "\n", "\n\n", "\n\n\n", "\n\n\n\n"], **roles)
    images = transformers.Gemma3ImageProcessor(size=dict(height=SIDE, width=SIDE))
    transformers.Gemma3Processor(images, tokenizer, image_seq_length=16).save_pretrained(folder)


def save_gemma_4(folder):
    roles = dict(image_token="<|image|>", boi_token="<|image>", eoi_token="<image|>")
    roles |= dict(audio_token="<|audio|>", boa_token="<|audio>", eoa_token="<audio|>")
    transformers.Gemma4Processor(
        feature_extractor=transformers.Gemma4AudioFeatureExtractor(),
        image_processor=transformers.Gemma4ImageProcessor(max_soft_tokens=70),
        tokenizer=_tokenizer([*roles.values(), "<|video|>"], **roles),
        video_processor=transformers.Gemma4VideoProcessor(),
        image_seq_length=70,
    ).save_pretrained(folder)


def save_llama_4(folder):
    marks = ("image", "image_start", "image_end", "patch", "tile_x_separator", "tile_y_separator")
    images = transformers.Llama4ImageProcessor(size=dict(height=SIDE, width=SIDE), max_patches=1)
    transformers.Llama4Processor(images, _tokenizer([f"<|{mark}|>" for mark in marks])).save_pretrained(folder)


def save_mistral_3(folder):
    images = transformers.PixtralImageProcessor(size=dict(longest_edge=SIDE), patch_size=14)
    tokenizer = _tokenizer(["[IMG]", "[IMG_BREAK]", "[IMG_END]"])
    transformers.PixtralProcessor(images, tokenizer, patch_size=14, spatial_merge_size=2).save_pretrained(folder)


def answers_to_images(llm, marks=(500,)):
    """To two of them, which must differ."""

    def answer(colour):
        image = Image.new("RGB", (SIDE, SIDE), colour)
        prompt = dict(prompt_token_ids=[5, 6, *marks, 7], multi_modal_data=dict(image=image))
        return logprobs_of(llm.generate([prompt], greedy(2), use_tqdm=False)[0])

    red, blue = answer("red"), answer("blue")
    assert red != blue
    return red, blue
