"""Subgroups of the point groups, and their axes."""

from functools import cache

import numpy as np

from cryorient.arrays import Array
from cryorient.geometry.point_groups import PointGroup, point_group


def maximal_subgroups(group: PointGroup) -> list[PointGroup]:
    """One of each kind that lies in no other proper subgroup. They keep the group's axes."""
    table = _products(group.operators)
    inverse = (table == 0).argmax(axis=1)
    proper = [members for members in _subgroups(table) if len(members) < len(group)]
    found, seen = [], set[frozenset[int]]()
    for members in sorted(proper, key=_largest_first):
        if members not in seen and not any(members < other for other in proper):
            index = sorted(members)
            seen |= {frozenset(table[table[g, index], inverse[g]]) for g in range(len(group))}
            found.append(PointGroup(_name(group.operators[index]), group.operators[index]))
    return found


def all_subgroups(group: PointGroup) -> list[tuple[PointGroup, list[int]]]:
    """Largest first, on the group's axes, each with the numbers of its operators in the group."""
    indices = map(sorted, sorted(_subgroups(_products(group.operators)), key=_largest_first))
    return [(PointGroup(_name(group.operators[i]), group.operators[i]), i) for i in indices]


@cache
def contains(group: str, subgroup: str) -> bool:
    """Whether a group has the other as a subgroup, on some axes. Each contains itself."""
    larger, order = point_group(group), len(point_group(subgroup))
    if len(larger) <= order or len(larger) % order:
        return group == subgroup
    return any(contains(name, subgroup) for name in _names_of_maximal(group))


def rotation_axes(operators: Array) -> list[tuple[int, Array]]:
    """The fold and unit vector (3,) of each axis, highest fold first."""
    # An operator leaves its axis, and only that, unmoved.
    directions = np.linalg.svd(operators[1:] - np.eye(3))[2][:, 2]
    directions *= np.sign(directions @ (0.01, 0.0001, 1))[:, None]
    same = np.abs(directions @ directions.T) > 1 - 1e-6
    axes = [(int(row.sum()) + 1, directions[i]) for i, row in enumerate(same) if row.argmax() == i]
    return sorted(axes, key=lambda axis: -axis[0])


@cache
def _names_of_maximal(name: str) -> set[str]:
    return {subgroup.name for subgroup in maximal_subgroups(point_group(name))}


def _largest_first(members: frozenset[int]) -> tuple[int, list[int]]:
    return -len(members), sorted(members)


def _name(operators: Array) -> str:
    order = len(operators)
    fold = rotation_axes(operators)[0][0] if order > 1 else 1
    if order in (fold, 2 * fold):
        return f"{'C' if order == fold else 'D'}{fold}"
    return {12: "T", 24: "O", 60: "I"}[order]


def _products(operators: Array) -> Array:
    """(order, order) the number of each product of two operators."""
    products = (operators[:, None] @ operators).reshape(len(operators), -1, 9)
    return (products @ operators.reshape(-1, 9).T).argmax(axis=2)


def _subgroups(table: Array) -> set[frozenset[int]]:
    """Two operators generate any group of rotations."""

    def closure(members: Array) -> frozenset[int]:
        while len(more := np.unique(table[np.ix_(members, members)])) > len(members):
            members = more
        return frozenset(members.tolist())

    cyclic = list({closure(np.unique([0, g])) for g in range(len(table))})
    return {closure(np.array(list(a | b))) for i, a in enumerate(cyclic) for b in cyclic[i:]}
