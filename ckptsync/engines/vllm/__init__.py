"""vLLM as a target. `settings`, `model_files`, `engine` and `plugin` can be imported with any vLLM, or none.

A commit crosses three kinds of process. In the front end, the agent drives `engine`, whose calls go through `core`. In
each engine core, `pause` holds the scheduler. In each worker, `worker` hands the step to a receiver, and `live` writes:
a patch from `chooser`, or a reload into the places that `placement` found at start-up. A colocated engine has all
three in each of the trainer's processes, and `colocated` keeps those in step.

vLLM views a model's tensors in checkpoint form from `start_reload` to `finish_reload`. At all other times they are in
kernel form, as the kernels' post-processing has left them.
"""
