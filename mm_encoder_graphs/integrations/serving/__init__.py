"""What the vLLM and SGLang plug-ins share. Nothing here imports either."""
