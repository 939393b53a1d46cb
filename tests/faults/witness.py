"""The worker extension of test_field.py."""

from tests.support.witness import Witness


class FieldWitness(Witness):
    def parameters(self):
        """Each one's identity and loader. They are kept, so that no identity can be used again."""
        parameters = dict(self.get_model().named_parameters())
        vars(self).setdefault("seen", []).append(parameters)
        loaders = {name: getattr(parameter, "weight_loader", None) for name, parameter in parameters.items()}
        return {name: [id(parameters[name]), getattr(loader, "__qualname__", None)] for name, loader in loaders.items()}

    def refuse_next_cache_reset(self):
        """For an engine of one worker, which shares a process with the scheduler."""
        from vllm.v1.core.sched.scheduler import Scheduler

        def refuse(*args, **options):
            Scheduler.reset_prefix_cache = reset
            return False

        reset, Scheduler.reset_prefix_cache = Scheduler.reset_prefix_cache, refuse
