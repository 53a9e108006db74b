"""The rules of a graph over neurons, by ordinary hooks and autograd on an eager Llama, GPT-2 or GPT-NeoX."""

from contextlib import ExitStack
from unittest import mock

import torch

_PATHS = {
    "llama": ("model.layers", "mlp.act_fn", "mlp.down_proj"),
    "gpt2": ("transformer.h", "mlp.act", "mlp.c_proj"),
    "gpt_neox": ("gpt_neox.layers", "mlp.act", "mlp.dense_4h_to_h"),
}


def _frozen_norm(norm, args, output):
    (x,) = args
    x = x - x.mean(-1, keepdim=True) if isinstance(norm, torch.nn.LayerNorm) else x
    eps = getattr(norm, "eps", None) or norm.variance_epsilon
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt().detach() * norm.weight + getattr(norm, "bias", 0)


def linearised(module, ids, stopped):
    """The embedding, each layer's neurons as they are computed and as they are passed on, and the last logits.

    No gradient passes through the neurons for which `stopped[layer]` holds.
    """
    blocks, activation, output = _PATHS[module.config.model_type]
    embedding = module.get_input_embeddings()(torch.tensor([ids])).detach().requires_grad_()
    computed, passed, softmax = [], [], torch.nn.functional.softmax

    def keep(_, args):
        (neurons,) = args
        computed.append((neurons + neurons.detach()) / 2 if module.config.model_type == "llama" else neurons)
        passed.append(torch.where(stopped[len(passed)], neurons.detach(), computed[-1]))
        return passed[-1]

    with ExitStack() as hooks, mock.patch("torch.nn.functional.softmax", lambda *a, **k: softmax(*a, **k).detach()):
        for part in (part for part in module.modules() if "Norm" in type(part).__name__):
            hooks.enter_context(part.register_forward_hook(_frozen_norm))
        for block in module.get_submodule(blocks):
            act = block.get_submodule(activation)
            hooks.enter_context(act.register_forward_hook(lambda _, args, y: args[0] * (y / args[0]).detach()))
            hooks.enter_context(block.get_submodule(output).register_forward_pre_hook(keep))
        return embedding, computed, passed, module(inputs_embeds=embedding).logits[0, -1]


def contributions(value, embedding, neurons):
    """Activation times gradient: `[position]` for the tokens, and `[layer, position, neuron]`."""
    gradients = torch.autograd.grad(value, [embedding, *neurons], retain_graph=True, materialize_grads=True)
    first, *others = (
        (one * gradient)[0].detach() for one, gradient in zip([embedding, *neurons], gradients, strict=True)
    )
    return first.sum(-1), torch.stack(others)
