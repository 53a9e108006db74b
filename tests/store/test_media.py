import shutil

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
import transformers
from PIL import Image

import interp
from interp.analyzers.base.data import Data
from tests.models import assert_near, tiny_module
from tests.store.corpus import contents

PIXELS = np.random.default_rng(0).integers(0, 256, (5, 20, 24, 3), dtype=np.uint8)
NAMES = ["cat/0.png", "cat/1.png", "cat/2.png", "dog/3.png", "dog/4.png"]
CLIPS = [(np.sin(np.arange(count) / 7) * 9000).astype(np.int16) for count in (3200, 16000, 8000)]
SITE, TWO_A_SHARD = "resid_post.1", {"shard_tokens": 512}


@pytest.fixture(scope="module")
def vit():
    processor = transformers.ViTImageProcessorPil(size={"height": 16, "width": 16})
    return interp.load(tiny_module("vit"), processor=processor)


@pytest.fixture(scope="module")
def whisper():
    """It hears one second, in 50 frames."""
    return interp.load(tiny_module("whisper"), processor=transformers.WhisperFeatureExtractor(chunk_length=1))


@pytest.fixture
def pictures(tmp_path):
    for name, pixels in zip(NAMES, PIXELS, strict=True):
        (tmp_path / "pictures" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "pictures" / name)
    return tmp_path / "pictures"


@pytest.fixture
def sounds(tmp_path):
    (tmp_path / "sounds").mkdir()
    for number, clip in enumerate(CLIPS):
        soundfile.write(tmp_path / "sounds" / f"{number}.wav", clip, 16000)
    return tmp_path / "sounds"


def by_hand(vit):
    with torch.no_grad():
        inputs = vit.processor(images=list(PIXELS), return_tensors="pt")
        return vit.module(**inputs, output_hidden_states=True).hidden_states[2]


def test_pictures_give_the_same_store_from_a_folder_a_table_or_memory(vit, pictures, tmp_path):
    import datasets

    embedded = [{"bytes": (pictures / name).read_bytes(), "path": name} for name in NAMES]
    pd.DataFrame({"image": embedded}).to_parquet(tmp_path / "hub.parquet")
    (tmp_path / "list.csv").write_text("\n".join(["File Name", *(f"pictures/{name}" for name in NAMES)]))
    dataset = datasets.Dataset.from_dict({"img": list(map(Image.fromarray, PIXELS))})
    for number, source in enumerate([pictures, tmp_path / "hub.parquet", tmp_path / "list.csv", PIXELS, dataset]):
        store = interp.capture(vit, source, SITE, out=tmp_path / str(number), **TWO_A_SHARD)
        assert (store.manifest.shard_rows, store.pooled) == ([2, 2, 1], False)
        assert_near(torch.stack([row[SITE] for row in store]), by_hand(vit))
    assert list(Data(tmp_path / "0")) == [{"image": str(pictures / name), "label": name[:3]} for name in NAMES]


def test_sounds_keep_their_own_frames_and_not_the_silence_after(whisper, sounds, tmp_path):
    import datasets

    embedded = [{"bytes": path.read_bytes(), "path": None} for path in sorted(sounds.iterdir())]
    dataset = datasets.Dataset.from_dict({"audio": embedded}).cast_column("audio", datasets.Audio())
    arrays = [{"array": clip, "sampling_rate": 16000} for clip in CLIPS]
    features = whisper.processor([clip / 32768 for clip in CLIPS], sampling_rate=16000, return_tensors="pt")
    with torch.no_grad():
        expected = whisper.module.get_encoder()(**features, output_hidden_states=True).hidden_states[1]
    for number, source in enumerate([sounds, dataset, arrays]):
        store = interp.capture(whisper, source, "resid_post.0", out=tmp_path / str(number))
        for row, whole, frames in zip(store, expected, (10, 50, 25), strict=True):
            assert_near(row["resid_post.0"], whole[:frames])


def test_a_bad_file_is_found_before_anything_is_written(vit, whisper, pictures, sounds, tmp_path):
    (pictures / NAMES[-1]).write_bytes((pictures / NAMES[-1]).read_bytes()[:200])
    soundfile.write(sounds / "long.wav", np.zeros(20000), 16000)
    cases = [
        (vit, pictures, SITE, r"4\.png.*truncated"),
        (vit, [{"image": b"no picture"}], SITE, "row 0: the image in this row is damaged"),
        (vit, [{"image": "absent.png"}], SITE, "row 0: cannot read .*absent.png"),
        (vit, PIXELS, [SITE, "vit.embeddings.patch_embeddings"], "other positions"),
        (whisper, sounds, SITE, r"long\.wav.*lasts 1\.2 s"),
    ]
    for model, data, sites, message in cases:
        with pytest.raises(interp.InterpError, match=message):
            interp.capture(model, data, sites, out=tmp_path / "acts")
        assert not (tmp_path / "acts").exists()


def test_pictures_are_known_by_their_content_wherever_they_are(vit, pictures, tmp_path):
    def capture(folder, **options):
        return interp.capture(vit, folder, SITE, out=tmp_path / "acts", pool="mean", **TWO_A_SHARD, **options)

    whole = contents(capture(pictures).path)
    (tmp_path / "acts" / "shard-00001.safetensors").unlink()
    moved = shutil.copytree(pictures, tmp_path / "moved")
    with (
        pytest.warns(interp.InterpWarning, match="made again"),
        pytest.raises(interp.InterpError, match="have changed"),
    ):
        capture(moved, announce=lambda _: shutil.copy(moved / NAMES[0], moved / NAMES[3]))
    with pytest.raises(interp.InterpError, match="other data"):
        capture(moved)
    with pytest.warns(interp.InterpWarning, match="made again"):
        store = capture(pictures.rename(tmp_path / "renamed"))
    assert contents(store.path) == whole
    assert_near(store.read(SITE), by_hand(vit).mean(1))


class Means:
    def run(self, model, prompts):
        return interp.Result.of(self, model, prompts, means=model.capture(prompts, SITE, pool="mean")[SITE])


def test_pictures_are_traced_from_a_folder_a_table_or_one_file(vit, pictures):
    (pictures.parent / "list.csv").write_text("\n".join(["image", *(f"pictures/{name}" for name in NAMES)]))
    for source, count in ((pictures, 5), (pictures.parent / "list.csv", 5), (pictures / NAMES[0], 1)):
        assert_near(torch.tensor(interp.trace(vit, source, Means())["means"]), by_hand(vit).mean(1)[:count])
