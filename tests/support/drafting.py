"""A worker that loads a real drafter with vLLM's own code, as the GPU model runner does, and never runs it.

vLLM's CPU model runner cannot draft, so the scheduler is not told. Give the speculative config as
`additional_config={"drafter": ...}`.
"""

from ckptsync.cpu_platform.worker import PlainCpuWorker  # isort: skip (it must patch torch first)

from vllm.config import SpeculativeConfig
from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

from tests.support.witness import contents_of


class DraftingWorker(PlainCpuWorker):
    def load_model(self, **kwargs):
        config, load_target = self.vllm_config, self.model_runner.load_model

        def load_both(**kwargs):
            load_target(**kwargs)
            layers = config.compilation_config.static_forward_context
            own = dict(layers)
            self.drafter = load_eagle_model(self.get_model(), config)
            for name in layers.keys() - own.keys():  # they would be given kv cache
                del layers[name]

        config.speculative_config = SpeculativeConfig(
            target_model_config=config.model_config,
            target_parallel_config=config.parallel_config,
            num_speculative_tokens=1,
            **config.additional_config["drafter"],
        )
        self.model_runner.load_model = load_both
        super().load_model(**kwargs)
        config.speculative_config = None

    def drafter_contents(self):
        return contents_of(self.drafter)

    def stale(self):
        return self.weight_transfer_engine._live.stale
