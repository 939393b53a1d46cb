"""What each process of a TRL trainer in colocate mode runs. An engine patches torch, so pytest's own process has none.

As a script, it runs examples/trl_grpo.py, and then saves the model and what each rank's engine holds.
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import ckptsync
from ckptsync.selftest.engine import greedy, logprobs_of
from ckptsync.selftest.witness import contents_of
from tests.support import trl_trainers
from tests.support.engines import ENGINE, Observation

WATCHED = "model.layers.0.mlp.down_proj.weight"
WITNESS = {"worker_extension_cls": ENGINE["worker_extension_cls"]}
_trainer = None  # this process's, between calls


def watch(trainer, format="fp8"):
    """Fills a list with the step and the version of each batch of rollouts, and with whether the engine's memory then
    had the trainer's current weights."""
    seen, generation = [], trainer.vllm_generation
    generate, tp = generation.llm.generate, generation.tensor_parallel_size

    def noting(*args, **kwargs):
        results = generate(*args, **kwargs)
        [version] = {span.version for result in results for span in result.outputs[0].weight_versions}
        [held] = generation.llm.apply_model(lambda model: model.get_parameter(WATCHED))
        weight = trainer.model.get_parameter(WATCHED).detach()
        expected = (ckptsync.quantize(weight)[0] if format == "fp8" else weight.bfloat16()).chunk(tp, 1)
        is_current = held.dtype == expected[0].dtype and held.float().equal(expected[dist.get_rank() % tp].float())
        seen.append((trainer.state.global_step, version, is_current))
        return results

    generation.llm.generate = noting
    return seen


def make(kind, model, out, **settings):
    global _trainer
    if dist.is_initialized():
        trl_trainers.set_launcher_variables()
    settings = dict(vllm_mode="colocate", vllm_max_model_length=ENGINE["max_model_len"], engine_args=WITNESS) | settings
    _trainer = trl_trainers.make_trainer(kind, model, out, **settings)
    return _trainer


def train(kind, model, out, **settings):
    """Returns what `watch` saw, and whether the engine is asleep. The model is saved in `out`."""
    trainer = make(kind, model, out, **settings)
    seen = [] if settings.get("lora") else watch(trainer, settings.get("format", "fp8"))
    trainer.train()
    if trainer.is_world_process_zero():
        (trainer.model.merge_and_unload() if settings.get("lora") else trainer.model).save_pretrained(out)
    return seen, trainer.vllm_generation.llm.llm_engine.is_sleeping()


def run_documented(code, model, out):
    """Returns the last version's label. The model is saved in `out`."""
    global _trainer
    settings = trl_trainers.SETTINGS | dict(output_dir=str(out))
    exec(code, names := dict(model=model, reward=trl_trainers.reward, dataset=trl_trainers.DATASET, settings=settings))
    _trainer = names["trainer"]
    _trainer.model.save_pretrained(out)
    return _trainer.last_sync.version


def observe(llm):
    """With a prompt that the chat model's few words cover too. An engine in this process needs no witness."""
    [output] = llm.generate([{"prompt_token_ids": list(range(3, 20))}], greedy(4), use_tqdm=False)
    logprobs = logprobs_of(output)
    assert len(logprobs) == 4
    is_here = llm.llm_engine.vllm_config.parallel_config.distributed_executor_backend == "external_launcher"
    return Observation(llm.apply_model(contents_of) if is_here else llm.collective_rpc("contents"), logprobs)


def wake_and_observe(trainer=None):
    llm = (trainer or _trainer).vllm_generation.llm
    if llm.llm_engine.is_sleeping():
        llm.wake_up()
    return observe(llm)


def evaluate_changed_weights():
    """Without a step. Returns what `watch` saw."""
    seen = watch(_trainer)
    _trainer.model.get_parameter(WATCHED).data *= -1
    _trainer.evaluate()
    return list(seen)


def train_until_a_commit_fails(model, out, **settings):
    """On rank 1, after its bytes are written. Saves the model of the step before in `out`, and returns the error."""
    from transformers import TrainerCallback

    trainer = make("grpo", model, out, **settings)

    class Spoil(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            if state.global_step == 1:
                trainer.model.save_pretrained(out, is_main_process=trainer.is_world_process_zero())
                trainer.vllm_generation.llm.collective_rpc("fail_next_commit", args=(1,))

    trainer.add_callback(Spoil())
    try:
        trainer.train()
    except ckptsync.SyncError as error:
        return str(error), trainer.state.global_step, trainer.last_sync.version


def generate_after_a_publish_behind_the_trainers_back(model, out):
    """Returns the errors of a rollout before any sync, and of one after that publish."""
    errors = []
    with ckptsync.Publisher() as publisher:
        trainer = make("rloo", model, out, publisher=publisher)
        llm = trainer.vllm_generation.llm

        def try_to_generate():
            try:
                llm.generate([{"prompt_token_ids": [5, 6]}], use_tqdm=False)
            except ckptsync.SyncError as error:
                errors.append(str(error))

        try_to_generate()
        trainer.evaluate()
        with ckptsync.attach(llm, publisher):
            publisher.publish(trl_trainers.make_model("dense", 1), version="another")
        try_to_generate()
    return errors


def run_example():
    sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
    import trl_grpo

    trainer = trl_grpo.main()
    llm, out = trainer.vllm_generation.llm, Path(trainer.args.output_dir)
    assert llm.llm_engine.is_sleeping()
    observed = wake_and_observe(trainer)
    (out / f"rank{dist.get_rank()}.json").write_text(json.dumps([observed.contents, observed.logprobs]))
    if trainer.is_world_process_zero():
        trainer.model.to(torch.bfloat16).save_pretrained(out / "trained")


if __name__ == "__main__":
    run_example()
