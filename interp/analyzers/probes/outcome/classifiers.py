"""The classifiers of trajectory features. scikit-learn fits them, and they are kept and applied as plain arrays."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from interp.stats import Floats
from interp.stats.logistic import Logistic, raw_weights, standardised

Kind = Literal["forest", "logistic", "boosted"]
Arrays = Mapping[str, NDArray[Any]]


def fit_classifier(kind: Kind, features: Floats, labels: NDArray[np.bool_], trees: int, seed: int) -> Any:
    """With balanced classes. `trees` is for the forest."""
    from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
    from sklearn.utils.class_weight import compute_sample_weight

    if kind == "forest":
        return RandomForestClassifier(trees, class_weight="balanced", random_state=seed).fit(features, labels)
    if kind == "boosted":
        weights = compute_sample_weight("balanced", labels)
        return GradientBoostingClassifier(init="zero", random_state=seed).fit(features, labels, weights)
    sparse = Logistic(l1_ratio=1, solver="liblinear", class_weight="balanced", random_state=seed)
    return standardised(sparse).fit(features, labels)


def as_arrays(kind: Kind, fitted: Any) -> dict[str, NDArray[Any]]:
    """A linear map, or the nodes of all the trees in one list, where a leaf is its own child."""
    if kind == "logistic":
        return dict(zip(("weight", "bias"), raw_weights(fitted), strict=True))
    trees = [tree.tree_ for tree in np.ravel(fitted.estimators_)]
    roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])

    def children(side: str) -> NDArray[np.int32]:
        own = [np.where(tree.children_left < 0, np.arange(tree.node_count), getattr(tree, side)) for tree in trees]
        return np.concatenate([root + nodes for root, nodes in zip(roots, own, strict=True)]).astype(np.int32)

    values = np.concatenate([tree.value[:, 0, -1] for tree in trees])
    return {
        "roots": roots.astype(np.int32),
        "left": children("children_left"),
        "right": children("children_right"),
        "feature": np.concatenate([tree.feature for tree in trees]).clip(min=0).astype(np.int32),
        "threshold": np.concatenate([tree.threshold for tree in trees]),
        "value": values * (1 / len(trees) if kind == "forest" else fitted.learning_rate),
    }


def apply_arrays(kind: Kind, arrays: Arrays, features: Floats) -> Floats:
    """The probability of the positive class, as the fitted classifier gives it."""
    if kind == "logistic":
        return expit(features @ arrays["weight"] + arrays["bias"])
    rounded = features.astype(np.float32)  # as scikit-learn's trees compare them
    nodes = np.tile(arrays["roots"], (len(features), 1))
    while (arrays["left"][nodes] != nodes).any():
        below = np.take_along_axis(rounded, arrays["feature"][nodes], 1) <= arrays["threshold"][nodes]
        nodes = np.where(below, arrays["left"][nodes], arrays["right"][nodes])
    total = arrays["value"][nodes].sum(1)
    return total.clip(0, 1) if kind == "forest" else expit(total)


def importances(kind: Kind, fitted: Any) -> Floats:
    """Each feature's share: of the impurity that the trees removed, or of the standardised weights' sizes."""
    sizes = np.abs(fitted[1].coef_[0]) if kind == "logistic" else fitted.feature_importances_
    return sizes / (sizes.sum() or 1)
