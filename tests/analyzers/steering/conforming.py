"""The data and settings with which the steering analyzers run small on the sample model."""

from interp.analyzers.conformance import sample_data, sample_model

_TEXTS = [row["text"] for row in sample_data()]


def steering(name, model=None):
    match name:
        case "memorisation":
            return {"prefix": 2, "continuation": 1}
        case "generate":
            return {"max_new_tokens": 3}
        case "gss":  # a model reproduces its own greedy text
            out = (model or sample_model()).generate(_TEXTS[::6], max_new_tokens=5, stop_ids=[])
            texts = [[*ids, *new] for ids, new in zip(out.prompt_ids, out.token_ids, strict=True)]
            settings = {"sites": "resid_post.1", "ranks": 1, "strengths": 1.0, "quantile": 0.8, "test_windows": 4}
            windows = {"prefix": len(out.prompt_ids[0]), "continuation": 5, "margin": 0.01}
            return {"data": texts, "background": _TEXTS * 2, "background_tokens": 128, **windows, **settings}
        case "dial":
            rows = [{"text": text, "positive": " met it", "negative": " gave"} for text in _TEXTS[:8]]
            return {"data": rows, "steps": 2, "rank": 2, "film_rate": None, "background": _TEXTS[:30]}
        case "contrast":
            rows = [
                {"positive": f"{text} met it", "negative": f"{text} gave it", "answer": " a", "contrast": " to"}
                | {"source": _TEXTS[index % 2]}
                for index, text in enumerate(_TEXTS[:8])
            ]
            return {"data": rows, "factors": "source", "layers": 1, "strengths": 1.0, "background": _TEXTS[:30]}
    return {}
