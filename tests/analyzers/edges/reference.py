"""Edge ablation by brute force, with ordinary PyTorch hooks and none of interp's code, for one unpadded prompt.

Each receiver's input is put together sender by sender, and the model's own norm and projection are run on it.
"""

import torch

PARTS = {
    "gpt2": ("ln_1", ("attn.c_attn",) * 3, "attn.c_proj", "ln_2", "ln_f"),
    "gpt_neox": (
        "input_layernorm", ("attention.query_key_value",) * 3, "attention.dense", "post_attention_layernorm",
        "final_layer_norm",
    ),
    "llama": (
        "input_layernorm", ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), "self_attn.o_proj",
        "post_attention_layernorm", "norm",
    ),
}  # fmt: skip


def run(module, ids, ablated=None, replacements=None):
    """The logits `[position, vocab]` and each sender's output. `ablated` maps "sender->receiver" to its mask."""
    config, trunk = module.config, module.base_model
    family, heads = config.model_type, config.num_attention_heads
    width, groups = config.hidden_size // heads, getattr(config, "num_key_value_heads", heads)
    norm, readers, writer, mlp_norm, final_norm = PARTS[family]
    outputs, stream, handles = {}, {}, []

    def read(receiver, x):
        for sender, output in outputs.items():
            if (mask := (ablated or {}).get(f"{sender}->{receiver}")) is not None:
                x = x + mask * (replacements[sender] - output)
        return x

    def columns(kind, head):
        index = "qkv".index(kind)
        start = {"gpt2": index * heads + head, "gpt_neox": 3 * head + index, "llama": head}[family] * width
        return slice(start, start + width)

    def hook_block(layer, block):
        def enter(_, args):
            stream["pre"] = args[0]
            outputs.setdefault("embed", args[0])

        def project(kind):
            def hook(part, _, output):
                output = output.clone()
                for head in range(heads if kind == "q" else groups):
                    own = block.get_submodule(norm).forward(read(f"{kind}.{layer}.{head}", stream["pre"]))
                    output[..., columns(kind, head)] = part.forward(own)[..., columns(kind, head)]
                return output

            return hook

        def write(part, args):
            for head in range(heads):
                alone = args[0] * (torch.arange(heads * width) // width == head)
                outputs[f"z.{layer}.{head}"] = part.forward(alone) - part.forward(alone * 0)

        return [
            block.register_forward_pre_hook(enter),
            *(block.get_submodule(r).register_forward_hook(project(k)) for k, r in zip("qkv", readers, strict=True)),
            block.get_submodule(writer).register_forward_pre_hook(write),
            block.get_submodule(mlp_norm).register_forward_pre_hook(lambda _, a: read(f"mlp_in.{layer}", a[0])),
            block.mlp.register_forward_hook(lambda _, a, output: outputs.update({f"mlp_out.{layer}": output})),
        ]

    for layer, block in enumerate(trunk.h if family == "gpt2" else trunk.layers):
        handles += hook_block(layer, block)
    handles.append(trunk.get_submodule(final_norm).register_forward_pre_hook(lambda _, a: read("logits", a[0])))
    try:
        with torch.no_grad():
            return module(torch.tensor([ids])).logits[0], outputs
    finally:
        for handle in handles:
            handle.remove()


def logit_diff(module, prompt, edges, replacements=None):
    """With these edges ablated; by default to the prompt's corrupt run."""
    replacements = replacements or run(module, prompt.corrupt)[1]
    logits = run(module, prompt.text, dict.fromkeys(edges, 1.0), replacements)[0][-1]
    return float(logits[prompt.answer] - logits[prompt.contrast])
