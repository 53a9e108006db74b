"""ACC++ written out as the formulas read: dense, slow, in float64, on activations from plain hooks."""

import torch

from tests.plain_families import PATHS, family_sites
from tests.plain_hooks import plain_sites

ALPHAS = torch.linspace(0, 1, 65, dtype=torch.float64)
TRAPEZOID = torch.tensor([0.5, *[1.0] * 63, 0.5], dtype=torch.float64) / 64


class DenseACC:
    def __init__(self, model, ids):
        self.model, self.weights, self.last = model, model.weights, len(ids) - 1
        family = self.family = model.module.config.model_type
        run = lambda module: module(torch.tensor([ids]))  # noqa: E731
        sites = family_sites(model.module, run) if family in PATHS else plain_sites(model.module, ids)
        self.sites = {name.replace("output", "logits"): value[0] for name, value in sites.items()}
        self.centre = self.weights.final_norm().centre
        self.rotations = torch.eye(model.d_head).double().expand(len(ids), -1, -1)
        if family in ("gpt_neox", "llama"):
            cos, sin = model.module.base_model.rotary_emb(self.sites["embed"], torch.arange(len(ids))[None])
            self.rotations, half = self.rotations.clone(), cos.shape[-1] // 2
            for i in range(half):
                self.rotations[:, i, i] = self.rotations[:, i + half, i + half] = cos[0, :, i]
                self.rotations[:, i, i + half], self.rotations[:, i + half, i] = sin[0, :, i], -sin[0, :, i]

    def own(self, layer):
        """The layer's own modules."""
        block = self.model.architecture.blocks[layer]
        return block, getattr(block, "self_attn", None)

    def after_attention(self, layer):
        """`[position, 1]`: what a post-norm divides by."""
        block, attention = self.own(layer)
        if not hasattr(block, "post_feedforward_layernorm"):
            return 1.0
        raw = attention.o_proj(self.sites[f"z.{layer}"].flatten(1)).detach()
        return (raw.square().mean(-1, keepdim=True) + self.model.module.config.rms_norm_eps).sqrt()

    def through_head_norm(self, kind, layer, head):
        """The gain `[d_head]` and the frozen scale `[position, 1]` between a projection and the rotation."""
        value, norm = self.sites[f"{kind}.{layer}"], getattr(self.own(layer)[1], f"{kind}_norm", None)
        if norm is None:
            return self.model.d_head**-0.5 if (self.family, kind) == ("opt", "q") else 1.0, 1.0
        gain = (norm.weight.detach() + ("gemma" in self.family)).view(-1, self.model.d_head)
        seen = value.flatten(1) if self.family == "olmo2" else value[:, head]
        return gain[head % len(gain)], (
            seen.square().mean(-1, keepdim=True) + self.model.module.config.rms_norm_eps
        ).sqrt()

    def weigh(self, z, layer, head):
        """The pattern of the last of these keys' positions. Which keys it sees is read off the model's own."""
        if self.family == "gemma2":
            z = 3.0 * (z / 3.0).tanh()
        seen = self.sites[f"pattern.{layer}"][head, z.shape[-1] - 1, : z.shape[-1]] > 0
        sink = self.own(layer)[1].sinks[head].detach().exp() if self.family == "gpt_oss" else 0.0
        return z.exp() * seen / ((z.exp() * seen).sum(-1, keepdim=True) + sink)

    def components(self, layers, sources):
        """(layer, head or kind, source or None) -> what it wrote at every position, over the norm's scale."""
        found = {(0, "embed", None): self.centre(self.sites["resid_pre.0"])}
        for layer in range(layers):
            attention, after = self.weights.attention(layer), self.after_attention(layer)
            normalised, output = attention.norm.normalise(self.sites[f"resid_pre.{layer}"]), attention.output()
            for head in range(self.model.n_heads):
                value = attention.value(head // attention.group)
                messages = (normalised @ value.weight + value.bias) @ output.weight[head]
                for t in range(sources):
                    found[layer, head, t] = self.sites[f"pattern.{layer}"][head, :, t, None] * messages[t] / after
            found[layer, "attn_bias", None] = output.bias.expand(self.last + 1, -1) / after
            found[layer, "mlp", None] = self.centre(self.sites[f"mlp_out.{layer}"])
        stream = self.sites[f"resid_post.{layers - 1}"]
        assert torch.allclose(sum(found.values())[:sources], self.centre(stream)[:sources], atol=1e-4)
        norm = self.weights.final_norm() if layers == self.model.n_layers else self.weights.attention(layers).norm
        return {key: value / norm.scale(stream)[:, None] for key, value in found.items()}

    def probability_seeds(self, tokens, tau):
        unembed = self.weights.unembedding().folded()
        shares = {
            key: value[-1] @ unembed.weight
            for key, value in self.components(self.model.n_layers, self.last + 1).items()
        }
        zeta = sum(shares.values())
        target = (zeta + unembed.bias)[tokens].softmax(0)

        def objective(z):
            return (z + unembed.bias).log_softmax(-1)[..., tokens] @ target

        path = (ALPHAS[:, None] * zeta).requires_grad_()
        gradient = torch.autograd.grad(objective(path) @ TRAPEZOID, path)[0].sum(0)
        seeds, left = {}, zeta
        for (layer, kind, t), share in sorted(shares.items(), key=lambda item: -item[1] @ gradient):
            seeds[layer, kind, self.last, self.last if t is None else t] = float(share @ gradient)
            left = left - share
            if objective(zeta) - objective(left) >= tau * (objective(zeta) - objective(0 * zeta)):
                return seeds
        raise AssertionError("the seeds ran out")

    def explain(self, layer, head, d, s):
        """(upstream node, side) -> weight, channels, signal and partner."""
        attention = self.weights.attention(layer)
        query, key = attention.query(head), attention.key(head // attention.group)
        q_gain, q_scale = self.through_head_norm("q", layer, head)
        k_gain, k_scale = self.through_head_norm("k", layer, head // attention.group)
        query, key = (type(p)(p.weight * gain, p.bias * gain) for p, gain in ((query, q_gain), (key, k_gain)))
        omega, width = query.weight @ key.weight.T, self.model.d_head
        rotations = self.rotations
        if self.family in PATHS and (rotary := self.weights.rotary(self.last + 1, layer)):
            rotations = rotary.rotate(rotations.transpose(0, 1)).transpose(0, 1)
        left, singular, right = torch.linalg.svd(omega)
        left, singular, right = left[:, :width], singular[:width], right[:width].T
        below = self.components(layer, d + 1)

        def rotated(reader, frozen):
            parts = {name: value @ reader.weight for name, value in below.items()}
            parts[0, "qk_offset", None] = reader.bias.expand(self.last + 1, -1)
            inverse = torch.linalg.pinv(reader.weight)
            return {
                name: torch.einsum("ja,jab->jb", part / frozen, rotations) @ inverse for name, part in parts.items()
            }

        dests, sources = rotated(query, q_scale), rotated(key, k_scale)
        scale = singular * attention.scale
        a, b = sum(dests.values())[d] @ left * scale, sum(sources.values())[: d + 1] @ right
        pattern = self.sites[f"pattern.{layer}"][head, d]
        scores, threshold, edges = b @ a, min(1, 2.5 / int((pattern > 0).sum())), {}
        assert torch.allclose(self.weigh(scores, layer, head), pattern[: d + 1].double(), atol=1e-4)
        path = (ALPHAS[:, None] * scores).requires_grad_()
        gradient = torch.autograd.grad(self.weigh(path, layer, head)[:, s] @ TRAPEZOID, path)[0].sum(0)
        effects = {
            "dest": {(c, k): (x[d] @ left[:, k]) * scale[k] * b[:, k] for c, x in dests.items() for k in range(width)},
            "src": {(c, k): a[k] * (x[: d + 1] @ right[:, k]) for c, x in sources.items() for k in range(width)},
        }
        for side, position, inputs, basis, form in (
            ("dest", d, dests, left, omega),
            ("src", s, sources, right, omega.T),
        ):
            z, weight = scores, float(self.sites[f"pattern.{layer}"][head, d, s])
            for (c, k), effect in sorted(effects[side].items(), key=lambda item: -item[1] @ gradient):
                z, before = z - effect, weight
                weight = float(self.weigh(z, layer, head)[s])
                if c[2] is None or c[2] <= position:
                    upstream = (c[0], c[1], position, position if c[2] is None else c[2])
                    edge = edges.setdefault((upstream, side), {"weight": 0, "channels": [], "signal": 0})
                    edge["weight"] += before - weight
                    edge["channels"].append(k)
                    edge["signal"] = edge["signal"] + (inputs[c][position] @ basis[:, k]) * basis[:, k]
                    edge["partner"] = edge["signal"] @ form
                if weight < threshold:
                    break
        return edges
