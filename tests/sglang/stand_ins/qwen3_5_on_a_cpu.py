"""A plug-in under which SGLang runs a Qwen3.5 that has only full attention."""


def add_shared_expert(hidden_states, gate_weight, shared_output, out):
    out += (hidden_states @ gate_weight).sigmoid()[:, None] * shared_output


REPLACEMENTS = {
    # SGLang cannot size the state cache of linear attention for a model without such layers.
    "sglang.srt.configs.hybrid_arch.hybrid_gdn_config": lambda model_config: None,
    "sglang.kernels.ops.elementwise.elementwise.fused_gate_sigmoid_mul_add": add_shared_expert,
}


def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    for target, replacement in REPLACEMENTS.items():
        HookRegistry.register(target, replacement, HookType.REPLACE)
