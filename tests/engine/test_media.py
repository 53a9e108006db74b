from functools import cache

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

import interp
from interp.engine.architecture.tiny_models import tiny_processor
from tests.models import assert_near, random_vector, tiny_module

PIXELS = np.random.default_rng(0).integers(0, 256, (5, 20, 24, 3), dtype=np.uint8)
SENTENCES = ["How do I top up my card?", "Lost it"]


def tone(seconds, rate):
    time = np.arange(round(seconds * rate)) / rate
    return 0.5 * np.sin(2 * np.pi * (300 + 400 * time) * time)


@pytest.fixture(scope="module")
def vit():
    return interp.load(tiny_module("vit"), processor=tiny_processor("vit"))


@pytest.fixture(scope="module")
def whisper():
    """It hears one second, in 50 frames."""
    return interp.load(tiny_module("whisper"), processor=tiny_processor("whisper"))


def _through_processor(model, images):
    with torch.no_grad():
        return model.module(**model.processor(images=images, return_tensors="pt"), output_hidden_states=True)


def test_an_image_reads_the_same_in_every_form(vit, tmp_path):
    image = Image.fromarray(PIXELS[0])
    image.save(tmp_path / "plain.png")
    exif = Image.Exif()
    exif[0x0112] = 6  # as a phone saves a picture that it took on its side
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    forms = [image, image.convert("RGBA"), PIXELS[0], PIXELS[0] / 255, torch.tensor(PIXELS[0]).permute(2, 0, 1)]
    expected = _through_processor(vit, image).hidden_states[2]
    for form in (*forms, tmp_path / "plain.png", str(tmp_path / "turned.png")):
        assert_near(vit.capture(form, "resid_post.1")["resid_post.1"], expected)
    grey = PIXELS[0, ..., 0]
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    acts = vit.capture([grey, tmp_path / "deep.png"], "resid_post.1")["resid_post.1"]
    assert_near(acts, _through_processor(vit, [Image.fromarray(grey).convert("RGB")] * 2).hidden_states[2])


def test_batches_of_images_pool_and_take_one_vector_each(vit):
    hidden, vectors = _through_processor(vit, list(PIXELS)).hidden_states[1], random_vector(5, 32)
    with vit.edit(interp.Add("resid_post.0", vectors, at=0)):
        assert_near(
            vit.capture(PIXELS, "resid_post.0", pool="model", batch_size=2)["resid_post.0"], hidden[:, 0] + vectors
        )
    assert_near(vit.capture(PIXELS, "resid_post.0", pool="mean", batch_size=2)["resid_post.0"], hidden.mean(1))
    acts = vit.capture(PIXELS, ["pattern.0", "output"], grad=True)
    acts["output"].sum().backward()
    assert acts["pattern.0"].grad.shape == (5, 4, 17, 17)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("missing.png", "Cannot read the image 'missing.png': No such file"),
        (__file__, "cannot identify image"),
        (PIXELS[0] - 0.5, "fractions from 0 to 1"),
        (PIXELS[:3, ..., 0], "three grey images or one in colour"),
        ([], "empty"),
        ([7], "not a int"),
    ],
)
def test_what_is_no_image_is_refused(vit, given, message):
    with pytest.raises(interp.InterpError, match=message):
        vit.capture(given, "resid_post.0")


def _heard(model, samples):
    features = model.processor(samples, sampling_rate=16000, return_tensors="pt").input_features
    with torch.no_grad():
        return model.module.get_encoder()(features).last_hidden_state[0]


def test_sounds_have_masks_and_times_and_leave_out_their_padding(whisper):
    clips = [interp.Audio(tone(seconds, 16000), 16000) for seconds in (0.31, 0.7)]
    acts, expected = whisper.capture(clips, "final_norm"), [_heard(whisper, clip.samples) for clip in clips]
    assert acts.mask.sum(1).tolist() == [16, 35]
    assert acts.seconds[1].tolist() == pytest.approx([0.02 * frame for frame in range(35)])
    assert_near(acts["final_norm"][0, :16], expected[0][:16])
    assert not acts["final_norm"][0, 16:].any()
    pooled, last = (whisper.capture(clips, "final_norm", pool=pool, batch_size=1) for pool in ("model", "last"))
    assert_near(pooled["final_norm"], torch.stack([expected[0][:16].mean(0), expected[1][:35].mean(0)]))
    assert_near(last["final_norm"], torch.stack([expected[0][15], expected[1][34]]))
    assert last.seconds.tolist() == pytest.approx([0.3, 0.68])
    with whisper.edit(interp.Ablate("z.0.1")):  # the padding is edited too, as real frames attend to it
        assert_near(whisper.capture(clips[0], "final_norm")["final_norm"][0], _heard(whisper, clips[0].samples)[:16])


def test_a_sound_reads_the_same_from_files_and_arrays(whisper, tmp_path):
    samples = tone(0.5, 16000)
    soundfile.write(tmp_path / "stereo.wav", np.stack([1.2 * samples, 0.8 * samples], axis=1), 16000, "FLOAT")
    expected = _heard(whisper, samples)[:25]
    for form in (tmp_path / "stereo.wav", {"array": samples, "sampling_rate": 16000}):
        assert_near(whisper.capture(form, "final_norm")["final_norm"][0], expected, 1e-3)


@pytest.mark.parametrize("rate", [8000, 44100])
def test_resampling_gives_the_same_tone(rate):
    from interp.engine.prompts.audio import read_audio

    pcm = interp.Audio((tone(0.5, rate) * 32768).astype(np.int16), rate)
    np.testing.assert_allclose(read_audio(pcm, 16000)[100:-100], tone(0.5, 16000)[100:-100], atol=2e-3)


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        (interp.Audio(np.zeros(24000), 16000), {}, "lasts 1.5 s, but this model hears 1 s"),
        (interp.Audio(np.zeros(1600), 16000), {"at": 5}, "Position 5 is out of range"),
        (interp.Audio(np.full(1600, 3000.0), 16000), {}, "floats from -1 to 1"),
        (interp.Audio(np.zeros(0), 16000), {}, "has shape"),
        (np.zeros(1600), {}, r"Give interp.Audio\(samples, rate\)"),
        (__file__, {}, "WAV, FLAC"),
    ],
)
def test_what_cannot_be_heard_is_refused(whisper, given, options, message):
    with pytest.raises(interp.InterpError, match=message):
        whisper.capture(given, "resid_post.0", **options)


@cache
def pretrained(name):
    model = interp.load(name, device="cpu")
    assert all(check.passed for check in model.check())
    return model


@pytest.mark.real
@pytest.mark.parametrize(
    ("name", "pooling"),
    [("sentence-transformers/all-MiniLM-L6-v2", "mean"), ("google-bert/bert-base-uncased", "first")],
)
def test_text_encoders_pool_in_their_own_way(name, pooling):
    model = pretrained(name)
    acts = model.capture(SENTENCES, "resid_post.-1", pool="model")["resid_post.-1"]
    for ours, text in zip(acts, SENTENCES, strict=True):
        hidden = model.module.base_model(**model.tokenizer(text, return_tensors="pt"))[0][0].detach()
        assert_near(ours, hidden.mean(0) if pooling == "mean" else hidden[0])


@pytest.mark.real
def test_bert_is_patched_at_its_mask():
    model, text = pretrained("google-bert/bert-base-uncased"), "the capital of {} is [MASK]."
    prompt = interp.Prompt(text.format("france"), "paris", "rome", text.format("italy"))
    result = interp.trace(model, prompt, "activation-patching", site="resid_pre.0", by="position", at=[3, 4])
    assert result["clean"] > 0 > result["corrupt"]
    assert result["effects"][0] == pytest.approx([0, 1], abs=1e-4)


@pytest.mark.real
@pytest.mark.parametrize(
    ("name", "site"),
    [
        ("google/vit-base-patch16-224", "final_norm"),
        ("facebook/dinov2-small", "final_norm"),
        ("microsoft/resnet-50", "resnet.encoder.stages.3"),
    ],
)
def test_image_models_pool_in_their_own_way(name, site):
    model, image = pretrained(name), Image.fromarray(PIXELS[0])
    with torch.no_grad():
        output = model.module.base_model(**model.processor(images=image, return_tensors="pt"))
    expected = output.last_hidden_state[:, 0] if "vit" in name else output.pooler_output.flatten(1)
    assert_near(model.capture(image, site, pool="model")[site], expected)
    assert_near(model.capture(image, site)[site], output.last_hidden_state)


@pytest.mark.real
def test_whisper_hears_a_file(tmp_path):
    model, samples = pretrained("openai/whisper-tiny"), tone(0.8, 16000)
    soundfile.write(tmp_path / "tone.wav", samples, 16000, "FLOAT")
    acts = model.capture(tmp_path / "tone.wav", ["final_norm", "model.encoder.layer_norm"])
    assert_near(acts["final_norm"][0], _heard(model, samples)[:40], 1e-3)
    assert torch.equal(acts["final_norm"], acts["model.encoder.layer_norm"])
    assert float(acts.seconds[0, -1]) == pytest.approx(0.78)
