"""A worker extension that runs one layer of the live model."""

import torch


class Layers:
    def run_layer(self, name, rows):
        from vllm.forward_context import set_forward_context

        with torch.inference_mode(), set_forward_context(None, self.vllm_config, num_tokens=len(rows)):
            result = self.get_model().get_submodule(name)(torch.tensor(rows, dtype=self.model_config.dtype))
        return (result[0] if isinstance(result, tuple) else result).tolist()
