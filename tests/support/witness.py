"""The self-test's worker extension, with more to report and more ways to damage the model."""

import os
import time

import torch

from ckptsync.selftest import witness
from ckptsync.selftest.witness import contents_of as contents_of
from ckptsync.selftest.witness import held_by


class Witness(witness.Witness):
    fail_next_patch = witness.Witness.fail_next_commit

    def slices(self):
        """What the receiver asks the publisher for: a box of each name."""
        return {piece.name: piece.box for piece in self.weight_transfer_engine._live.mirror.layout.slices}

    def not_patched(self):
        """The tensors and layers that a patch commit loads whole."""
        chooser = self.weight_transfer_engine._live._chooser
        return [thing.name for thing in (*chooser._placement.untraced, *chooser._alone)]

    def audit(self):
        """The layers whose live bytes are not what the mirror says."""
        return self.weight_transfer_engine._live.audit()

    def set_environment(self, variables):
        """Workers have the variables that the fork server started with."""
        os.environ.update(variables)

    def damage_mirror(self, rank, name):
        if self.rank == rank:
            mirror = self.weight_transfer_engine._live.mirror
            mirror.bytes_of([piece.name for piece in mirror.layout.slices].index(name))[0] ^= 1

    def parameter_bytes(self):
        """Of those that vLLM has marked as coming from the checkpoint, unlike MLA's derived matrices."""
        return sum(parameter.nbytes for parameter in self.get_model().parameters() if hasattr(parameter, "_ckpt"))

    def is_ray_actor(self):
        import ray

        return ray.is_initialized() and ray.get_runtime_context().get_actor_id() is not None

    def damage_kv_scales(self, how):
        for layer in (module for module in self.get_model().modules() if hasattr(module, "_k_scale")):
            for name in [name for name, _ in held_by(layer) if name.startswith(".") and "_scale" in name]:
                name = name[1:]
                value = getattr(layer, name)
                if how == "deleted":
                    if name != "_o_scale_float":
                        delattr(layer, name)
                    continue
                new = {"zeroed": 0.0, "reset": 1.0, "randomized": torch.rand(()).item()}[how]
                if torch.is_tensor(value):
                    value.data.fill_(new)
                elif value is not None:
                    setattr(layer, name, new)

    def plant(self, fault, rank=0, times=1):
        """Makes the next `times` reloads on one rank go wrong, after the first layer's post-processing.

        Ranks are counted across data-parallel engines.
        """
        if self.parallel_config.data_parallel_index * self.parallel_config.world_size + self.rank != rank:
            return
        layer = next(module for name, module in self.get_model().named_modules() if name.endswith(".o_proj"))
        method = layer.quant_method
        if fault.startswith("attribute"):
            layer.derived = torch.zeros(4, 6)
        remaining = [times]

        def faulty(module):
            type(method).process_weights_after_loading(method, module)
            if module is not layer:
                return
            remaining[0] -= 1
            if not remaining[0]:
                del method.process_weights_after_loading
            if fault == "raise":
                raise MemoryError("planted fault")
            elif fault == "parameter data":
                layer.weight.data = layer.weight.data.clone()
            elif fault == "parameter object":
                layer.weight = torch.nn.Parameter(layer.weight.data.clone(), requires_grad=False)
            elif fault == "buffer":
                attention = self.get_model().model.layers[0].self_attn.attn
                attention._k_scale = attention._k_scale.clone()
            elif fault == "attribute":
                layer.derived = layer.derived.clone()
            else:
                raise AssertionError(fault)

        method.process_weights_after_loading = faulty

    def swap_two_rows(self, rank):
        """Damage that a plain sum would miss."""
        if self.rank == rank:
            rows = self.get_model().model.layers[1].mlp.down_proj.weight.data.view(torch.uint8)
            rows[[3, 4]] = rows[[4, 3]]

    def flip_bit(self, rank, name, at=1234):
        if self.rank == rank:
            storage = self.get_model().get_parameter(name).untyped_storage()
            storage[at] ^= 1

    def disguise(self, what):
        """Makes the layer that `plant` spoils something that ckptsync has never seen. None takes that back."""
        layer = self.get_model().model.layers[0].self_attn.o_proj
        kernel = layer.quant_method.fp8_linear
        known = vars(self).setdefault("known_kernel", type(kernel))
        vars(layer).pop("process_weights_after_loading", None)
        kernel.__class__ = known

        def halve_scales(_, layer):
            layer.weight_scale_inv.data /= 2

        if what == "liar":
            kernel.__class__ = type("Liar", (known,), {"process_weights_after_loading": halve_scales})
        elif what == "hook":
            layer.process_weights_after_loading = lambda: None

    def crash_on_half_written_weights(self):
        """As a GPU's kernels may, where the CPU's would only compute rubbish."""

        def check(*_):
            assert not self.has_incomplete_weight_update(), "a forward pass ran on a half-written model"

        self.get_model().register_forward_pre_hook(check)

    def slow_down(self, seconds):
        """Each forward pass takes that much longer, as a larger model's would."""
        if not hasattr(self, "delay_s"):
            self.get_model().register_forward_pre_hook(lambda *_: time.sleep(self.delay_s))
        self.delay_s = float(seconds)

    def swap_final_norm(self):
        """Moves a parameter between syncs. A second call moves it back."""
        weight = self.get_model().model.norm.weight
        weight.data, self.spare = getattr(self, "spare", weight.data.clone()), weight.data

    def remove_planted_attribute(self):
        vars(self.get_model().model.layers[0].self_attn.o_proj).pop("derived", None)
