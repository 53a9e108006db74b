import base64
import io

import numpy as np
import pandas
import pytest
import soundfile
import torch

import interp
from interp.engine.architecture.tiny_models import tiny_processor
from tests.analyzers.dc_sae.cases import fit, tones
from tests.models import assert_near, tiny_module


def whisper():
    return interp.load(tiny_module("whisper"), processor=tiny_processor("whisper"))


def musicgen():
    """Its EnCodec gives the two codebooks that the decoder reads."""
    codec = {"model_type": "encodec", "hidden_size": 8, "num_filters": 2, "codebook_size": 64, "num_lstm_layers": 1}
    module = tiny_module("musicgen", audio_encoder=codec | {"sampling_rate": 16000, "target_bandwidths": [0.6]})
    with torch.no_grad():  # the codebooks start as zeros, and must lie where sounds do to tell them apart
        for name, weight in module.audio_encoder.encoder.named_parameters():
            weight.mul_("bias" not in name)  # random biases would drown the sound
        sounds = torch.cat([torch.tensor(row["audio"].samples).float() for row in tones()])
        frames = module.audio_encoder.encoder(sounds[None, None])[0].T
        first, second = (layer.codebook.embed for layer in module.audio_encoder.quantizer.layers)
        first.copy_(frames[:64])
        second.copy_((frames[-64:] - frames.mean(0)) / 4)
    module.generation_config.update(pad_token_id=97, bos_token_id=97, decoder_start_token_id=97, do_sample=False)
    module.generation_config.update(suppress_tokens=list(range(64, 97)))  # the codec has no such codes
    return interp.load(module)


def written(rows, folder):
    for number, row in enumerate(rows):
        soundfile.write(folder / f"{number}.wav", row["audio"].samples, row["audio"].rate)
    pandas.DataFrame(rows).assign(audio=[f"{n}.wav" for n in range(len(rows))]).to_csv(
        folder / "takes.csv", index=False
    )
    return folder / "takes.csv"


def played(example):
    return soundfile.read(io.BytesIO(base64.b64decode(example["mp3"])))


def test_long_sounds_become_windows_without_padding_that_can_be_played(tmp_path):
    model, rows = whisper(), tones(seconds=1.2)
    fitted = fit(model, written(rows, tmp_path), store=tmp_path / "acts")
    store = interp.open(tmp_path / "acts")
    assert fitted["view"] == "augment"
    assert [len(row["resid_post.1"]) for row in store] == [30] * 48  # 0.6 s of the model's 1 s; two windows, two views
    second = interp.Audio(rows[0]["audio"].samples[4800:], 8000)
    assert_near(store[2]["resid_post.1"][5:], model.capture(second, "resid_post.1")["resid_post.1"][0, 5:], 0.05)
    assert not torch.allclose(store[2]["resid_post.1"], store[3]["resid_post.1"], atol=0.01)

    opened = interp.open(fitted.save(tmp_path / "sae", keep_texts=True))
    shown = {one["feature"] for one in opened["galleries"]}
    other = next(f for f in range(32) if opened["density"][f] > 0 and f not in shown)
    example = opened.feature(other)["galleries"][0]["top"][0]
    samples, rate = played(example)
    assert example["seconds"] in (pytest.approx([0, 0.6]), pytest.approx([0.6, 1.2]))
    assert len(samples) / rate == pytest.approx(0.6, abs=0.05)
    pitch = np.abs(np.fft.rfft(samples))[: round(600 * len(samples) / rate)].argmax() * rate / len(samples)
    assert pitch == pytest.approx(900 * (1 + int(example["work"])) / (2 * np.pi), abs=3)
    assert "<audio controls" in opened.feature(other).to_html()

    for file in tmp_path.glob("*.wav"):
        file.unlink()
    assert "its file cannot be read" in opened.feature(other).to_html()
    assert opened.to_html() == fitted.to_html()
    assert "Prompt 0: variation" in interp.trace(model, [tones()[0]["audio"]], opened).to_html()


def test_a_store_of_sounds_plays_its_files(tmp_path):
    store = interp.capture(whisper(), written(tones(), tmp_path), "resid_post.0", out=tmp_path / "acts")
    fitted = fit(None, store)
    assert fitted["view"] == "resample"
    assert fitted["galleries"][0]["top"][0]["seconds"] == pytest.approx([0, 0.3])


def test_musicgen_reads_a_sound_as_when_it_continues_it():
    model, sound = musicgen(), np.random.default_rng(0).uniform(-1, 1, 3200).astype("float32")
    seen = []
    block = model.module.decoder.model.decoder.layers[1]
    with block.register_forward_hook(lambda _, __, out: seen.append(out[0] if isinstance(out, tuple) else out)):
        inputs = model.module.get_unconditional_inputs()
        model.module.generate(**inputs, input_values=torch.tensor(sound)[None, None], max_new_tokens=4)
    ours = model.capture([interp.Audio(sound, 16000), interp.Audio(-sound, 16000)], "resid_post.1")["resid_post.1"]
    assert ours.shape == (2, 11, 32)
    assert_near(ours[:1], seen[0])
    assert not torch.allclose(ours[0], ours[1])
    with pytest.raises(interp.InterpError, match=r"hears 1\.3 s"):
        model.capture(interp.Audio(np.zeros(32000), 16000), "resid_post.1")


def test_musicgen_is_fitted_on_sounds_in_memory_and_steered_while_it_generates():
    model = musicgen()
    fitted = fit(model, tones(seconds=0.2), site="resid_post.1")
    assert (fitted["skip"], fitted["view"]) == (1, "augment")
    assert len(played(fitted["galleries"][0]["top"][0])[0]) > 0

    def first_step(*edits):
        with model.edit(*edits), model.watch("resid_post.1") as seen:
            model.module.generate(**model.module.get_unconditional_inputs(), max_new_tokens=4)
        return seen["resid_post.1"][0, 0]

    steer = fitted.steer("p1", top=1, strength=2.0)
    feature = 16 + (fitted["performer_codes"][1] - fitted["performer_codes"][[0, 2, 3]].nanmean(0)).argmax()
    assert_near(first_step(steer) - first_step(), 2 * fitted["W_dec"][feature])
    with pytest.raises(interp.InterpError, match="load the whole, whose codec"):
        fit(interp.load(tiny_module("musicgen_decoder")), tones())
