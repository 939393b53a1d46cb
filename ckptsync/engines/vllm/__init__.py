"""vLLM as a target. `settings`, `model_files`, `engine` and `plugin` can be imported whatever vLLM there is, or none.

A commit crosses three kinds of process. In the front end, the agent drives `engine`, whose calls go through `core`.
In each engine core, `pause` holds the scheduler. In each worker, `worker` hands the step to a receiver, and `live`
writes: a patch from `chooser`, or a reload into the places that `placement` found at start-up.
"""
