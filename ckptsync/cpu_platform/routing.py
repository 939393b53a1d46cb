"""`--enable-return-routed-experts`, which vLLM's CPU model runner lacks. It drives vLLM's own connector, for 0.36."""

from collections.abc import Callable
from typing import Any

import numpy as np
from vllm.distributed.aux_output_connector.worker import get_aux_output_connector


def return_routed_experts(runner: Any, kv_cache_config: Any) -> None:
    connector = runner.aux_output_connector = get_aux_output_connector(runner.model, runner.vllm_config)
    connector.initialize_output_storage(kv_cache_config)
    execute: Callable[..., Any] = runner.execute_model
    sample: Callable[..., Any] = runner.sample_tokens

    def begin_and_execute(scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("dummy_run"):
            connector.begin_step(scheduler_output.aux_output_connector_metadata)
        return execute(scheduler_output, *args, **kwargs)

    def sample_and_collect(*args: Any, **kwargs: Any) -> Any:
        state = runner.execute_model_state
        pending = state and connector.prepare_output(state.input_batch)
        output = sample(*args, **kwargs)
        if pending:
            sampled = np.array([len(tokens) for tokens in output.sampled_token_ids])
            pending.enqueue_cpu_copy(num_sampled=sampled, num_rejected=np.zeros_like(sampled))
            output.aux_output_connector_output = pending.process_output()
        return output

    runner.execute_model, runner.sample_tokens = begin_and_execute, sample_and_collect
