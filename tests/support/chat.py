"""A tiny chat model for the examples."""

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from examples.grpo_fp8 import CITIES, NAMES
from tests.support.models import save_model


def save_chat_model(folder):
    """A tiny random model that knows so few words that some of its answers are right, so that it trains."""
    words = ["unknown", "start", "end", *CITIES, *NAMES, "lives", "in", "Where", "does", "live", "word", ":"]
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, unk_token="unknown"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message['content'] }} {% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="end", chat_template=template).save_pretrained(folder)
    return save_model(folder, "dense", vocab_size=len(words))
