"""Every site of one unpadded prompt, read with ordinary PyTorch hooks and none of interp's code."""

import sys

import torch


def plain_sites(module, ids):
    config, trunk = module.config, module.base_model
    family, heads = config.model_type, config.num_attention_heads
    blocks = trunk.h if family == "gpt2" else trunk.layers
    inputs, outputs, sites = {}, {}, {}

    def keep(part, args, output):
        inputs[part] = args[0].clone() if args else None
        outputs[part] = output.clone() if isinstance(output, torch.Tensor) else output

    handles = [part.register_forward_hook(keep) for part in trunk.modules()]
    with torch.no_grad():
        sites["logits"] = module(torch.tensor([ids])).logits
    for handle in handles:
        handle.remove()

    def by_head(x, count=heads):
        return x.view(1, len(ids), count, -1)

    sites["embed"] = outputs[module.get_input_embeddings()]
    sites["final_norm"] = outputs[trunk].last_hidden_state
    for layer, block in enumerate(blocks):
        if family == "gpt2":
            sites["pos_embed"] = outputs[trunk.wpe]
            attention, merge, first, second = block.attn, block.attn.c_proj, block.mlp.c_fc, block.mlp.c_proj
            q, k, v = map(by_head, outputs[attention.c_attn].chunk(3, dim=-1))
            sites[f"resid_mid.{layer}"] = inputs[block.ln_2]
        elif family == "gpt_neox":
            attention, merge = block.attention, block.attention.dense
            first, second = block.mlp.dense_h_to_4h, block.mlp.dense_4h_to_h
            q, k, v = by_head(outputs[attention.query_key_value]).chunk(3, dim=-1)
        else:
            attention, merge = block.self_attn, block.self_attn.o_proj
            first, second = block.mlp.gate_proj, block.mlp.down_proj
            q = by_head(outputs[attention.q_proj])
            k, v = (by_head(outputs[p], config.num_key_value_heads) for p in (attention.k_proj, attention.v_proj))
            sites[f"resid_mid.{layer}"] = inputs[block.post_attention_layernorm]
        rot_q, rot_k = q, k
        if family != "gpt2":
            rotate = sys.modules[type(block).__module__].apply_rotary_pos_emb
            rot_q, rot_k = rotate(q, k, *outputs[trunk.rotary_emb], unsqueeze_dim=2)
        keys = rot_k.repeat_interleave(heads // k.shape[2], dim=2)
        scores = rot_q.transpose(1, 2) @ keys.permute(0, 2, 3, 1) / q.shape[-1] ** 0.5
        scores = scores.masked_fill(torch.ones(len(ids), len(ids)).triu(1).bool(), torch.finfo(scores.dtype).min)
        found = {
            "resid_pre": inputs[block], "resid_post": outputs[block], "q": q, "k": k, "v": v,
            "rot_q": rot_q, "rot_k": rot_k, "scores": scores, "pattern": scores.softmax(-1),
            "z": by_head(inputs[merge]), "attn_out": outputs[attention][0],
            "mlp_in": inputs[block.ln_2 if family == "gpt2" else block.post_attention_layernorm],
            "mlp_pre": outputs[first], "mlp_post": inputs[second], "mlp_out": outputs[block.mlp],
        }  # fmt: skip
        sites |= {f"{kind}.{layer}": value for kind, value in found.items()}
    return sites


def real_part(acts, site, row):
    """One prompt's part of a padded capture, with hidden scores as zeros so that they do not set the scale."""
    length = int(acts.mask[row].sum())
    if site.startswith(("scores", "pattern")):
        return acts[site][row, ..., :length, :length].tril()
    return acts[site][row, :length]


def single(sites, site):
    return sites[site][0].tril() if site.startswith(("scores", "pattern")) else sites[site][0]


def blocks_of(module):
    trunk = module.base_model
    return trunk.h if module.config.model_type == "gpt2" else trunk.layers


def hooked_logits(module, ids, changes):
    """`[position, vocab]`, where `changes` maps a site to a function that changes a copy `[position, ...]` of it."""

    def changed(value, change):
        value = value.clone()
        change(value[0])
        return value

    handles = []
    for site, change in changes.items():
        kind, _, layer = site.partition(".")
        block = blocks_of(module)[int(layer or 0)]
        if kind == "mlp_post":
            part = list(block.mlp.children())[1 if module.config.model_type != "llama" else 2]
            handles.append(part.register_forward_pre_hook(lambda _, args, change=change: changed(args[0], change)))
        else:
            part = {"embed": module.get_input_embeddings(), "resid_post": block, "mlp_out": block.mlp}[kind]
            handles.append(part.register_forward_hook(lambda _, args, output, change=change: changed(output, change)))
    try:
        with torch.no_grad():
            return module(torch.tensor([ids])).logits[0]
    finally:
        for handle in handles:
            handle.remove()
