"""A small TopK SAE trained on GPT-2's centred stream, then used as a pretrained one would be.

python -m benchmarks.saes train wikitext2_valid_slice.txt sae/
python -m benchmarks.saes measure wikitext2_test_slice.txt sae/
"""

import argparse
from pathlib import Path

import torch
from sae_lens import SAE, TopKSAE, TopKSAEConfig
from sae_lens.analysis.sae_transformer_bridge import SAETransformerBridge
from sae_lens.saes.sae import SAEMetadata

import interp

MODEL, HOOK, CONTEXT = "openai-community/gpt2", "blocks.6.hook_resid_pre", 128
PROCESSING = {"center_writing_weights": True}
PROMPTS = ["The Golden Gate Bridge opened in 1937", "She scored two goals in the final"]


def train(model: interp.Model, text: Path, folder: Path, tokens: int = 32_000, steps: int = 300) -> None:
    ids = model.vocabulary.encode(text.read_text(encoding="utf-8"))[:tokens]
    windows = [[model.tokenizer.bos_token_id, *row] for row in torch.tensor(ids).unfold(0, 127, 127).tolist()]
    x = model.capture(windows, HOOK)[HOOK][:, 1:].flatten(0, 1)
    x = x - x.mean(-1, keepdim=True)
    torch.manual_seed(0)
    metadata = SAEMetadata(
        model_name="gpt2-small",
        hook_name=HOOK,
        context_size=CONTEXT,
        prepend_bos=True,
        exclude_special_tokens=True,
        model_from_pretrained_kwargs=PROCESSING,
    )
    sae = TopKSAE(TopKSAEConfig(d_in=768, d_sae=2048, k=32, metadata=metadata))
    with torch.no_grad():
        sae.W_dec.copy_(torch.nn.functional.normalize(x[torch.randperm(len(x))[:2048]] - x.mean(0), dim=1))
        sae.W_enc.copy_(0.2 * sae.W_dec.T)
        sae.b_dec.copy_(x.mean(0))
    optimiser = torch.optim.Adam(sae.parameters(), 1e-3)
    for _ in range(steps):
        batch = x[torch.randint(len(x), (512,))]
        optimiser.zero_grad()
        (sae(batch) - batch).square().mean().backward()
        optimiser.step()
        sae.W_dec.data = torch.nn.functional.normalize(sae.W_dec.data, dim=1)
    sae.save_model(folder)


def measure(model: interp.Model, text: Path, folder: Path) -> None:
    for tokens, centre in ((10_000, False), (10_000, None)):
        result = interp.trace(
            model, PROMPTS, "sae-features", sae=folder, corpus=text, corpus_tokens=tokens, centre=centre, top=3
        )
        print(f"centre={centre}: {result['corpus']['fit']}", flush=True)
    result.save(folder / "features.html")

    bridge, sae = SAETransformerBridge.boot_transformers(MODEL, **PROCESSING), SAE.load_from_disk(folder)
    with torch.no_grad():
        _, cache = bridge.run_with_cache_with_saes(PROMPTS[0], saes=[sae])
    theirs = cache[bridge.get_sae_hook_name(sae)][:, 1:]
    for centre in (None, False):
        ours = interp.attach_sae(model, folder, centre=centre).capture(PROMPTS[0]).values[:, 1:]
        gap = (ours - theirs).abs().max()
        print(f"centre={centre}: features differ from SAELens's by {gap:.1e} of {theirs.max():.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["train", "measure"])
    parser.add_argument("text", type=Path)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("sae"))
    arguments = parser.parse_args()
    step = train if arguments.step == "train" else measure
    step(interp.load(MODEL, device="cpu", bos=True), arguments.text, arguments.folder)
