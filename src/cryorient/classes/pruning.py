"""Drop the classes that a mixture needs least.

Expectation-maximisation stays near its start, so it begins with too many classes, and loses them
a few at a time (Figueiredo and Jain 2002).
"""

import numpy as np

from cryorient.arrays import Array

# Nats for each member. A class that adds less is not told apart from the others.
LEAST_GAIN = 1.5
# The classes that are left take over the members, and must settle before they are judged.
FRACTION_KEPT = 0.7
# Spare classes are judged by their gain over this power of their size, so that rare views can stay.
RARITY = 0.75
CLASSES_PER_DROP = 100
IMAGES_PER_CLASS, FEWEST_IMAGES = 10, 4000


def prune(log_likelihoods: Array, kept: Array, most: int) -> Array:
    """The fractions (classes,) of a mixture, with zero for the classes that were dropped.

    Args:
        log_likelihoods: (n, classes) of images in random order, which the references do not hold.
        kept: (classes,) which are in the mixture so far.
        most: how many may stay. Fewer do if some cannot be told from the others.
    """
    classes = np.flatnonzero(kept)
    values = log_likelihoods[: max(FEWEST_IMAGES, IMAGES_PER_CLASS * len(classes)), classes]
    likelihoods = np.exp(np.maximum(values - values.max(axis=1, keepdims=True), -200), dtype=float)
    fewest = max(int(FRACTION_KEPT * min(most, len(classes))), 1)
    fractions = np.full(len(classes), 1 / len(classes))
    while True:
        for _ in range(2):
            fractions *= (1 / (likelihoods @ fractions)) @ likelihoods / len(likelihoods)
        if len(classes) <= fewest:
            break
        members = np.maximum(fractions * len(likelihoods), 1)
        gains = _gains(likelihoods, fractions)
        if len(classes) > most:
            count = min(len(classes) // CLASSES_PER_DROP + 1, len(classes) - most)
            dropped = np.argsort(gains / members**RARITY)[:count]
        elif (gains / members).min() < LEAST_GAIN:
            dropped = np.argsort(gains / members)[:1]
        else:
            break
        classes, fractions = np.delete(classes, dropped), np.delete(fractions, dropped)
        likelihoods = np.delete(likelihoods, dropped, axis=1)
    mixture = np.zeros(len(kept))
    mixture[classes] = np.maximum(fractions, 1e-9)
    return mixture


def _gains(likelihoods: Array, fractions: Array) -> Array:
    """(classes,) the log likelihood that the mixture would lose without each."""
    terms = likelihoods * fractions
    totals, best = terms.sum(axis=1, keepdims=True), (np.arange(len(terms)), terms.argmax(axis=1))
    others = totals - terms
    terms[best] = 0
    others[best] = terms.sum(axis=1)  # the difference above would round to zero
    return np.log(totals / others).sum(axis=0) + len(terms) * np.log1p(1e-12 - fractions)
