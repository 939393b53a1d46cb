"""TRL's trainers on a tiny model. Importing TRL is slow, so tests import this only when they run."""

import os

import torch
import torch.distributed as dist
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from trl import DistillationConfig, GRPOConfig, RLOOConfig

from ckptsync.integrations.trl import DistillationTrainer, GRPOTrainer, RLOOTrainer, Synced
from tests.support.models import make_model, save_model

DATASET = Dataset.from_dict({"prompt": [f"w{n} w{n + 7} w{2 * n}" for n in range(3, 19)]})
SETTINGS = dict(
    max_steps=3,
    learning_rate=1e-3,
    lr_scheduler_type="constant",
    per_device_train_batch_size=4,
    per_device_eval_batch_size=4,
    num_generations=4,
    max_completion_length=4,
    use_cpu=True,
    bf16=False,
    logging_steps=1,
    save_strategy="no",
    disable_tqdm=True,
    report_to="none",
)


def save_with_tokenizer(folder):
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(500)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", bos_token="w1", eos_token="w2")
    tokenizer.chat_template = "{% for message in messages %}{{ message['content'] }} {% endfor %}"
    tokenizer.save_pretrained(folder)
    return str(save_model(folder, "dense"))


def reward(completion_ids, **_):
    return [sum(ids) / 1000 for ids in completion_ids]


OWN_ARGUMENTS = ("publisher", "store", "match", "format", "engine_args")


def make_trainer(kind, model, out, lora=False, **settings):
    """`settings` has those of the config, and ckptsync's own arguments."""
    own = {name: settings.pop(name) for name in OWN_ARGUMENTS if name in settings}
    own["peft_config"] = LoraConfig(target_modules="all-linear") if lora else None
    settings = SETTINGS | dict(output_dir=str(out), use_vllm=True) | settings
    if kind == "distillation":
        del settings["num_generations"]
        return DistillationTrainer(
            model, make_model("dense", 1, torch.float32), DistillationConfig(**settings), DATASET, **own
        )
    if kind == "experimental":  # one that imports VLLMGeneration only as it is made
        from trl.experimental.sdft import SDFTConfig, SDFTTrainer

        class Own(Synced, SDFTTrainer):
            pass

        return Own(
            model, SDFTConfig(**settings), DATASET.add_column("privileged_context", ["w9"] * len(DATASET)), **own
        )
    trainer, config = {"grpo": (GRPOTrainer, GRPOConfig), "rloo": (RLOOTrainer, RLOOConfig)}[kind]
    return trainer(model, reward, config(**settings), DATASET, DATASET.take(2), **own)


def make(model, out, url, publisher, kind="grpo", **settings):
    """In server mode."""
    return make_trainer(
        kind, model, out, **dict(vllm_mode="server", vllm_server_base_url=url, publisher=publisher) | settings
    )


def watch(trainer):
    """Fills a list with the trainer's step and the versions that vLLM reported, for each batch of rollouts."""
    seen = []

    def note(response, **_):
        if response.ok and len(choices := response.json()["choices"]) > 1:
            [version] = {span["version"] for choice in choices for span in choice["weight_versions"]}
            seen.append((trainer.state.global_step, version))

    trainer.vllm_generation.vllm_client.session.hooks["response"].append(note)
    return seen


def set_launcher_variables():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, MASTER_ADDR="127.0.0.1")
    os.environ["OMP_NUM_THREADS"] = "1"


def train_as_a_rank(*args, **settings):
    set_launcher_variables()
    trainer = make(*args, **settings)
    seen = watch(trainer) if dist.get_rank() == 0 else None
    trainer.train()
    trainer.save_model()
    return type(trainer.model_wrapped).__name__, trainer.last_sync.version, seen
