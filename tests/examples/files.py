"""The files that the manual's commands take for granted. Each function writes one page's into the current folder."""

import json
from importlib.metadata import distribution
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pandas
import soundfile
from PIL import Image

import interp
from tests.models import real_model

THINGS = ["film", "meal", "hotel", "concert", "journey", "lecture", "garden", "book"]
MOODS = [("great", "awful"), ("lovely", "horrible"), ("superb", "dreadful"), ("pleasant", "nasty")]
REVIEWS = [
    {"text": f"The {thing} was {word}", "label": word == mood[0], "group": thing}
    for thing, mood in product(THINGS, MOODS)
    for word in mood
]
TEXTS = [{"text": row["text"]} for row in REVIEWS]
NEUTRAL = [" ".join(text.split()) for text in topics.values()]


def table(name, rows):
    frame = pandas.DataFrame(rows)
    frame.to_csv(name, index=False) if name.endswith(".csv") else frame.to_json(name, orient="records", lines=True)


def fields(prompts):
    return [{key: getattr(prompt, key) for key in ("text", "answer", "contrast", "corrupt")} for prompt in prompts]


def sound(name, pitch, noise):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    hiss = np.random.default_rng(pitch).normal(0, noise, 4000)
    soundfile.write(name, 0.3 * np.sin(np.arange(4000) * pitch / 2500) + hiss, 16000)
    return name


def probe(folder, rows, model="gpt2"):
    interp.fit(real_model(model), rows, "probe", kind="linear", layers=1, penalty=1, permutations=1).save(folder)


def contrasts():
    return [
        {"positive": f"The {thing} was {good}. It was", "negative": f"The {thing} was {bad}. It was"}
        | {"answer": " good", "contrast": " bad", "source": "ab"[index % 2], "topic": "xy"[index // 2 % 2]}
        for thing in THINGS[:6]
        for index, (good, bad) in enumerate(MOODS)
    ]


def alignment():
    table("texts.csv", TEXTS)
    ours = np.random.default_rng(0).normal(size=(90, 6))
    np.save("ours.npy", ours), np.save("theirs.npy", ours[:, ::-1])
    tree = [{"text": thing, "label": thing} for thing in THINGS]
    table("concepts.csv", tree + [{"text": r["text"], "label": r["text"], "parent": r["group"]} for r in REVIEWS])
    table("prompts.csv", [{"text": f"The {thing} was", "answer": " good", "contrast": " bad"} for thing in THINGS[:3]])
    small = {"layers": 10, "strengths": 1.0, "test_windows": 3}
    interp.fit(real_model("gpt2"), contrasts(), "contrast", **small).save("contrast")


def command_line():
    table("pairs.csv", fields(interp.task(real_model("pythia"), "ioi", n=2)))
    table("labelled.csv", REVIEWS)
    probe("probe", REVIEWS)
    interp.capture(real_model("gpt2"), REVIEWS, "resid_post.1", out="acts")


def corpora():
    table("labelled.csv", REVIEWS)
    table("corpus.jsonl", REVIEWS)
    Path("pictures").mkdir()
    Image.new("RGB", (40, 30), "red").save("pictures/red.png")
    sound("clips/hum.wav", 200, 0)


def dash_attention():
    table("long.jsonl", [{"text": text[:900]} for text in NEUTRAL if len(text) > 900][:2])


def diff():
    table("texts.csv", [{"text": "The cat sat down.", "group": "prose"}, {"text": "x = 1", "group": "code"}])


def resampling():
    table("questions.csv", [{"text": "Name a colour."}])
    Path("grade.py").write_text("def is_wrong(reply):\n    return len(reply.text) % 2 == 0\n")


def dc_sae():
    styles = {"YLT": "And lo, {} is the {}, saith he unto them", "BSB": "So {} is the {}, he told all of them"}
    table(
        "translations.csv",
        [
            {"text": form.format(word, thing), "work": thing, "rendition": f"{style} {word}", "performer": style}
            for thing, (style, form), word in product(THINGS, styles.items(), ("this", "that", "here"))
        ],
    )
    takes = product((200, 400, 800), range(4))
    table("takes.csv", [{"audio": sound(f"{p}-{t}.wav", p, t / 9), "work": p, "rendition": t} for p, t in takes])


def lens_and_attribution():
    table("texts.jsonl", [{"text": text[:400]} for text in NEUTRAL[:12]])


def probes():
    table("labelled.csv", REVIEWS)


def probes_related():
    table(
        "questions.csv", [{"text": f"Describe the {thing} {mood[0]}ly."} for thing, mood in product(THINGS, MOODS[:3])]
    )
    Path("grade.py").write_text("def is_wrong(reply):\n    return len(reply.text) % 2 == 0\n")
    interp.capture(real_model("gpt2"), REVIEWS, "resid_post.1", out="acts")
    probe("probe", REVIEWS)
    probe("other", [row | {"label": row["group"] < "h"} for row in REVIEWS])
    table("texts.csv", [{"text": row["text"].replace("The", "Our")} for row in REVIEWS])
    table("prompts.csv", REVIEWS[:2])
    table("labelled.jsonl", [{key: row[key] for key in ("text", "label")} for row in REVIEWS[:16]])


def recall():
    rows = []
    for fact in interp.task(real_model("gpt2"), "facts", n=16, relation="capital"):
        subject = fact.text[slice(*fact.spans["subject"])]
        rows.append({"template": fact.text.replace(subject, "{}"), "subject": subject, "answer": fact.answer})
    table("facts.jsonl", rows)


def scrubbing():
    Path("claims.json").write_text(json.dumps([{"site": ["z.9.6", "z.9.9"], "agree": "answer", "at": "END"}]))


def shadow_casting():
    table("texts.csv", TEXTS)


def signals():
    Path("corpus.txt").write_text("\n".join(row["text"] for row in REVIEWS))


def steering():
    rows = product(THINGS, MOODS)
    table(
        "pairs.csv",
        [{"text": f"The {t} was", "positive": f" {good}", "negative": f" {bad}"} for t, (good, bad) in rows],
    )


def steering_contrast():
    table("pairs.csv", contrasts())


def steering_gss():
    file = next(file for file in distribution("rich").files if file.name.upper().startswith("LICENSE"))
    text = " ".join(file.read_text(encoding="utf-8").split())
    table("licences.jsonl", [{"text": text[text.index("Permission is") :]}])
    Path("clean.txt").write_text("\n".join(NEUTRAL), encoding="utf-8")
