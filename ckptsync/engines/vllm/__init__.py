"""vLLM as a target. This file, `settings` and `catalog` import no vLLM."""
