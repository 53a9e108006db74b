import numpy as np
import pytest
import torch
from torch import nn

import interp
from interp.engine.architecture.tiny_models import tiny_processor
from tests.models import assert_near, random_vector, tiny_model, tiny_module


class Mixer(nn.Module):
    """A block as people write them: it returns a tuple."""

    def __init__(self):
        super().__init__()
        self.attend = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        mixed, weights = self.attend(x, x, x)
        return x + mixed.tanh(), weights


class Homemade(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layers, self.head = nn.Embedding(11, 8), nn.ModuleList([Mixer(), Mixer()]), nn.Linear(8, 5)

    def forward(self, ids):
        x = self.table(ids)
        for layer in self.layers:
            x, _ = layer(x)
        return self.head(x), x


def _by_hand(module, part, clean, corrupt, index=slice(None)):
    """The logits with one module's clean output put into the corrupt run."""
    kept = []

    def hook(_, args, output):
        value = (output[0] if isinstance(output, tuple) else output).clone()
        kept.append(value)
        value[:, index] = kept[0][:, index]
        return (value, *output[1:]) if isinstance(output, tuple) else value

    with torch.no_grad(), part.register_forward_hook(hook):
        module(clean[None])
        output = module(corrupt[None])
    return output[0] if isinstance(output, torch.Tensor) else output[0][0]


pytestmark = pytest.mark.filterwarnings("ignore:The gap between")


@pytest.fixture
def homemade():
    torch.manual_seed(0)
    return Homemade().eval()


def test_a_homemade_transformer_is_patched_by_module_and_position(homemade):
    pairs = [([1, 2, 3, 4], [1, 7, 3, 4]), ([5, 6, 0, 2], [9, 6, 0, 1])]
    prompts = [interp.Prompt(clean, 3, 1, corrupt) for clean, corrupt in pairs]
    result = interp.trace(homemade, prompts, "activation-patching", site="layers.*", by="position")
    assert result["labels"] == {"site": ["layers.0", "layers.1"], "position": ["0", "1", "2", "3"]}
    for row, pair in enumerate(pairs):
        for layer in range(2):
            for position in range(4):
                logits = _by_hand(homemade, homemade.layers[layer], *map(torch.tensor, pair), position)[-1]
                ours = result["per_prompt"]["values"][row][layer][position]
                assert ours == pytest.approx(float(logits[3] - logits[1]), abs=1e-5)
    assert "layers.1" in repr(result)


def test_inputs_of_several_lengths_are_each_scored_at_their_own_end(homemade):
    pairs = [([1, 2, 3, 4], [1, 7, 3, 4]), ([5, 6], [9, 6])]
    prompts = [interp.Prompt(clean, 3, 1, corrupt) for clean, corrupt in pairs]
    values = interp.trace(homemade, prompts, "activation-patching", site="layers.*.attend")["per_prompt"]["values"]
    for row, pair in enumerate(pairs):
        logits = _by_hand(homemade, homemade.layers[0].attend, *map(torch.tensor, pair))[-1]
        assert values[row][0] == pytest.approx(float(logits[3] - logits[1]), abs=1e-5)
    with pytest.raises(interp.InterpError, match="differ in length"):
        interp.trace(homemade, interp.Prompt([1, 2], 3, 1, [1, 2, 3]), "activation-patching", site="layers.0")


def test_a_convolutional_classifier_is_patched_across_batches(tmp_path):
    torch.manual_seed(0)
    branch = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3))
    module, clean, corrupt = branch.eval(), random_vector(20, 1, 4, 4), random_vector(20, 1, 4, 4, seed=1)
    prompts = [interp.Prompt(a, 0, 2, b) for a, b in zip(clean, corrupt, strict=True)]
    result = interp.trace(module, prompts, "activation-patching", site="1")
    logits = module(clean).detach()
    assert_near(torch.tensor(result["per_prompt"]["values"])[:, 0], logits[:, 0] - logits[:, 2])
    mean = interp.trace(module, prompts, "activation-patching", site="1", replacement="mean", mean_over="clean")
    assert mean["values"] == pytest.approx([result["clean"]], abs=1e-5)  # what follows is linear
    zero = interp.trace(module, clean, "activation-patching", site="1", replacement="zero", metric=lambda y, _: y[:, 1])
    assert zero["values"] == pytest.approx([float(module[3].bias[1].detach())])
    assert interp.open(result.save(tmp_path / "patched.json")).to_dict() == result.to_dict()


def test_a_vision_transformers_heads_are_patched():
    model = tiny_model("vit")
    clean, corrupt = random_vector(3, 16, 16), random_vector(3, 16, 16, seed=1)
    result = interp.trace(model, interp.Prompt(clean, "LABEL_1", "0", corrupt), "activation-patching")
    with model.edit(interp.Replace("z.1.2", model.capture(clean[None], "z.1"))):
        logits = model.module(corrupt[None]).logits[0].detach()
    assert result["values"][1][2] == pytest.approx(float(logits[1] - logits[0]), abs=1e-5)


@pytest.mark.parametrize(
    ("family", "prompt", "message"),
    [
        ("vit", interp.Prompt(random_vector(3, 16, 16), 0, 1), "has no corrupt"),
        ("vit", interp.Prompt(random_vector(3, 16, 16), 0, 7, random_vector(3, 16, 16)), "no class 7"),
        ("vit", interp.Prompt(random_vector(3, 16, 16), "cat", 1, random_vector(3, 16, 16)), "no class 'cat'"),
        ("dinov2", interp.Prompt(random_vector(3, 16, 16), 0, 1, random_vector(3, 16, 16)), "has no head"),
        ("bert", interp.Prompt([4, 5], 0, 1, [4, 6]), "mask token"),
    ],
)
def test_what_cannot_be_scored_is_refused(family, prompt, message):
    with pytest.raises(interp.InterpError, match=message):
        interp.trace(tiny_model(family), prompt, "activation-patching")


@pytest.mark.parametrize("site", ["resid_post.0", "z.1"])
def test_a_sound_is_patched_with_the_silence_after_it(site):
    model = interp.load(tiny_module("whisper"), processor=tiny_processor("whisper"))
    clean, corrupt = (np.sin(np.arange(count) / period) / 2 for count, period in ((4000, 3), (6000, 7)))
    prompt = interp.Prompt(interp.Audio(clean, 16000), corrupt=interp.Audio(corrupt, 16000))
    result = interp.trace(model, prompt, "activation-patching", site=site, metric=lambda output, _: output[:, 0, 0])
    encoder, kept = model.module.encoder, []
    features = [model.processor(x, sampling_rate=16000, return_tensors="pt").input_features for x in (clean, corrupt)]
    projection = encoder.layers[1].self_attn.out_proj
    with projection.register_forward_pre_hook(lambda _, args: kept.append(args[0])):
        whole = encoder(features[0])[0]
    with projection.register_forward_pre_hook(lambda _, args: torch.cat([kept[0][..., :8], args[0][..., 8:]], -1)):
        one_head = encoder(features[1])[0]
    expected = (whole if site == "resid_post.0" else one_head)[0, 0, 0].item()
    assert np.ravel(result["values"])[0] == pytest.approx(expected, abs=1e-4)
