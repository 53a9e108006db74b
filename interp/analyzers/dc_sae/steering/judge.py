"""A judge of performer and work that reads only the text, and shares nothing with the model or the dictionary."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from interp.errors import InterpError

_INVERSE_PENALTY = 10.0


@dataclass(frozen=True)
class JudgedText:
    """A text with its work, rendition and performer."""

    text: str
    work: str
    rendition: str
    performer: str | None


class Judge:
    """Classifies a text's performer and work from its words alone."""

    def __init__(self, training: Sequence[JudgedText], everything: Sequence[JudgedText]) -> None:
        """Performers are learnt from `training`. A work is known by all its renditions' words."""
        from sklearn.feature_extraction.text import TfidfVectorizer
        from sklearn.pipeline import make_pipeline

        from interp.stats.logistic import Logistic

        named = [one for one in training if one.performer is not None]
        self._style = make_pipeline(
            TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4), lowercase=False, sublinear_tf=True),
            Logistic(C=_INVERSE_PENALTY, class_weight="balanced", max_iter=1000),
        )
        works: dict[str, list[str]] = {}
        for one in everything:
            works.setdefault(one.work, []).append(one.text)
        self._works = list(works)
        # Words that most works have are no sign of any.
        self._words = TfidfVectorizer(sublinear_tf=True, max_df=0.5)
        try:
            self._style.fit([one.text for one in named], [one.performer for one in named])
            self._profiles = self._words.fit_transform(["\n".join(texts) for texts in works.values()])
        except ValueError:
            raise InterpError(
                "No judge can be learnt from these texts. It needs training renditions by two performers, and words "
                "that only some works have."
            ) from None
        self.performers: list[str] = self._style.classes_.tolist()

    def performer(self, texts: Sequence[str], name: str) -> NDArray[np.float64]:
        """The probability that each text is by this performer."""
        return self._style.predict_proba(texts)[:, self.performers.index(name)]

    def work(self, texts: Sequence[str], works: Sequence[str]) -> NDArray[np.float64]:
        """For each text, the share of other works that it resembles less than its own. A tie counts half."""
        cosines = (self._words.transform(texts) @ self._profiles.T).toarray()
        own = cosines[np.arange(len(texts)), [self._works.index(work) for work in works], None]
        return ((cosines < own).sum(1) + ((cosines == own).sum(1) - 1) / 2) / (len(self._works) - 1)
