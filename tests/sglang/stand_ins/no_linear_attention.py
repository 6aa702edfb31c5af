"""A plug-in under which SGLang starts a Qwen3.5 that has only full attention.

Its linear attention has no kernels here, and it cannot size a state cache for no such layers.
"""


def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    target = "sglang.srt.configs.hybrid_arch.hybrid_gdn_config"
    HookRegistry.register(target, lambda model_config: None, HookType.REPLACE)
