"""A vLLM engine on its own model against the same engine with the plugin. See docs/vllm.md."""
