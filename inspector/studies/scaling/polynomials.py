"""Many polynomials at once, through values on one grid, in exact arithmetic."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy

Point = tuple[int, ...]
_SUPERSCRIPTS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")


@dataclass
class Polynomials:
    powers: list[Point]  # of each variable, for each term
    numerators: numpy.ndarray  # of Python integers, by term and polynomial
    denominator: int

    def scaled_at(self, point: Point) -> numpy.ndarray:
        """The values, times the denominator."""
        return numpy.array(monomials(self.powers, point), dtype=object) @ self.numerators

    def at(self, point: Point) -> numpy.ndarray:
        return (2 * self.scaled_at(point) + self.denominator) // (2 * self.denominator)

    def are_whole_at(self, point: Point) -> numpy.ndarray:
        return self.scaled_at(point) % self.denominator == 0

    def fall(self) -> numpy.ndarray:
        """Which polynomials turn negative at large sizes, as no real count of bytes does."""
        falls = numpy.zeros(self.numerators.shape[1], dtype=bool)
        for term, row in zip(self.powers, self.numerators, strict=True):
            higher = [other != term and _divides(term, other) for other in self.powers]
            falls |= (row < 0) & (self.numerators[higher] == 0).all(axis=0)
        return falls

    def has_fractions(self, column: int) -> bool:
        return any(self.numerators[:, column] % self.denominator)

    def text(self, column: int, names: Sequence[str]) -> str:
        terms = sorted(zip(self.powers, self.numerators[:, column], strict=True), key=_by_degree)
        text = ""
        for powers, numerator in (term for term in terms if term[1]):
            factor = abs(Fraction(numerator, self.denominator))
            words = [
                f"{factor.numerator:,}" if factor.denominator == 1 else f"{float(factor):,.6g}"
            ]
            for name, power in zip(names, powers, strict=True):
                if power:
                    words.append(name + str(power).translate(_SUPERSCRIPTS) if power > 1 else name)
            text += f" {'-' if numerator < 0 else '+'} {'·'.join(words)}"
        return text.removeprefix(" + ").strip() or "0"


def _divides(term: Point, other: Point) -> bool:
    return all(a <= b for a, b in zip(term, other, strict=True))


def _by_degree(term: tuple[Point, int]) -> tuple[int, ...]:
    return -sum(term[0]), *(-power for power in term[0])


def monomials(powers: Sequence[Point], point: Point) -> list[int]:
    return [math.prod(map(pow, point, each)) for each in powers]


def interpolate(axes: Sequence[Sequence[int]], values: numpy.ndarray) -> Polynomials:
    """The polynomials through `values`, which has a row for each point of the axes' grid."""
    numerators, denominator = values.astype(object).reshape(*map(len, axes), -1), 1
    for position, axis in enumerate(axes):
        basis, divisor = _lagrange_basis(axis)
        numerators = numpy.moveaxis(numpy.tensordot(basis, numerators, (0, position)), 0, position)
        denominator *= divisor
    powers = list(itertools.product(*(range(len(axis)) for axis in axes)))
    return Polynomials(powers, numerators.reshape(len(powers), -1), denominator)


def _lagrange_basis(axis: Sequence[int]) -> tuple[numpy.ndarray, int]:
    """Lagrange's coefficients by value and power, and their common denominator."""
    rows, divisors = [], []
    for value in axis:
        others = [other for other in axis if other != value]
        row = [1]
        for other in others:
            row = [lower - other * same for lower, same in zip([0, *row], [*row, 0], strict=True)]
        rows.append(row)
        divisors.append(math.prod(value - other for other in others))
    common = math.lcm(*divisors)
    scaled = [[n * common // d for n in row] for row, d in zip(rows, divisors, strict=True)]
    return numpy.array(scaled, dtype=object), common


def approximate(
    polynomials: Polynomials, columns: Sequence[int], points: Sequence[Point], values: numpy.ndarray
) -> None:
    """Refit these columns by least squares, as a curve through every point swings beyond them.

    They get no negative terms, and no powers higher than those of the other polynomials.
    """
    from scipy.optimize import nnls

    powers = polynomials.powers
    others = numpy.delete(polynomials.numerators, columns, axis=1)
    used = [term for term, row in zip(powers, others, strict=True) if row.any()]
    used.append(tuple(1 for _ in points[0]))
    allowed = [i for i, term in enumerate(powers) if any(_divides(term, other) for other in used)]
    design = numpy.array([monomials(powers, point) for point in points], dtype=float)[:, allowed]
    scale = design.max(axis=0)
    precision = 2**32
    polynomials.numerators *= precision
    polynomials.denominator *= precision
    for column in columns:
        weights = nnls(design / scale, values[:, column].astype(float))[0] / scale
        polynomials.numerators[:, column] = 0
        polynomials.numerators[allowed, column] = [
            round(Fraction(weight) * polynomials.denominator) for weight in weights
        ]
