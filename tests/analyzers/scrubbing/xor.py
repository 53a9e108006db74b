"""A GPT-2 whose circuit is known, because its weights are written down here.

A prompt is four tokens below 8. Head 0.0 copies the parity of token 0, head 0.1 that of token 1, and MLP 0 writes
their XOR, which the logits of 8 and 9 read. Head 1.0 copies the parity of token 2, which nothing reads.
"""

import random

import torch

import interp
from tests.models import tiny_module

TOKEN_BITS, POSITIONS, A, B, XOR, DECOY = slice(0, 3), slice(3, 7), 7, 8, 9, 10
# Features have mean zero and are used with a sign only, so no LayerNorm's scale depends on the prompt.
FEATURES = torch.eye(32)[::2] - torch.eye(32)[1::2]


def xor_model():
    module = tiny_module("gpt2", num_hidden_layers=2, activation_function="relu", tie_word_embeddings=False)
    trunk = module.transformer
    with torch.no_grad():
        for name, weight in module.named_parameters():
            weight.fill_("ln_" in name and name.endswith("weight"))
        signs = torch.tensor([[2.0 * (token >> bit & 1) - 1 for bit in range(3)] for token in range(8)])
        trunk.wte.weight[:8] = signs @ FEATURES[TOKEN_BITS]
        trunk.wpe.weight[:4] = FEATURES[POSITIONS]
        for layer, head, source, feature in [(0, 0, 0, A), (0, 1, 1, B), (1, 0, 2, DECOY)]:
            attention, slot = trunk.h[layer].attn, 8 * head
            attention.c_attn.bias[slot] = 100
            attention.c_attn.weight[:, 32 + slot] = FEATURES[POSITIONS][source]
            attention.c_attn.weight[:, 64 + slot] = FEATURES[0]
            attention.c_proj.weight[slot] = FEATURES[feature] / 4
        mlp = trunk.h[0].mlp  # |a - b| - |a + b|
        for neuron, (a, b) in enumerate([(1, -1), (-1, 1), (1, 1), (-1, -1)]):
            mlp.c_fc.weight[:, neuron] = a * FEATURES[A] + b * FEATURES[B]
            mlp.c_proj.weight[neuron] = -a * b * FEATURES[XOR] / 8
        module.lm_head.weight[8], module.lm_head.weight[9] = -FEATURES[XOR], FEATURES[XOR]
    return interp.load(module)


def xor_prompts(count=96):
    rows = [[code >> shift & 7 for shift in (0, 3, 6, 9)] for code in random.Random(0).sample(range(8**4), count)]
    return [interp.Prompt(row, 8 + (row[0] + row[1]) % 2, 9 - (row[0] + row[1]) % 2) for row in rows]


def parity(position):
    return lambda prompt: prompt.text[position] % 2
