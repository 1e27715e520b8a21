"""Derives the constants of the kernel math functions.

Run `python scripts/math_coefficients.py` (needs mpmath) to rewrite
crates/kernel/src/math/coefficients.rs.
"""

import math
import struct
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mpmath import mp

# mpmath has no type annotations.
Real = Any

TARGET = Path(__file__).parent.parent / "crates/kernel/src/math/coefficients.rs"
HEADER = """\
//! Written by `scripts/math_coefficients.py`: change the script, not this file.
//!
//! Polynomials list their constant term first. Each error is the largest that the polynomial,
//! with its coefficients as rounded here, adds to the function, relative to the function's value.
"""

# An even count keeps zero, where the targets are 0/0, out of symmetric intervals.
NODES = 160
CHUNK_BITS = 52
# The largest angle skips 18 chunks and uses the next 5.
CHUNKS = 23


def fit(
    target: Callable[[Real], Real],
    weight: Callable[[Real], Real],
    interval: tuple[Real, Real],
    terms: int,
) -> tuple[list[float], Real]:
    """Returns a polynomial near the least max |weight * (p - target)|, and that error.

    Lawson's reweighted least squares tolerates a weight that vanishes inside the
    interval, which Remez's exchange does not. Coefficients are rounded one at a time,
    so that the later ones make up for the rounding of the earlier.
    """
    start, end = interval
    angles = (mp.pi * (i + 0.5) / NODES for i in range(NODES))
    nodes = [(start + end + (end - start) * mp.cos(angle)) / 2 for angle in angles]
    powers = [[x**k for x in nodes] for k in range(2 * terms)]
    weights = [abs(weight(x)) for x in nodes]
    rest = [target(x) for x in nodes]
    emphasis = [mp.one] * NODES
    rounded: list[float] = []
    for first in range(terms):
        free = range(first, terms)
        for _ in range(4 if rounded else 24):
            scales = [e * w * w for e, w in zip(emphasis, weights, strict=True)]
            moments = [mp.fdot(scales, row) for row in powers]
            scaled = [s * r for s, r in zip(scales, rest, strict=True)]
            solution = mp.lu_solve(
                mp.matrix([[moments[i + j] for j in free] for i in free]),
                mp.matrix([mp.fdot(scaled, powers[i]) for i in free]),
            )
            for n in range(NODES):
                value = mp.fdot(solution, [powers[k][n] for k in free])
                emphasis[n] *= weights[n] * abs(value - rest[n])
        rounded.append(float(solution[0]))
        rest = [r - rounded[-1] * p for r, p in zip(rest, powers[first], strict=True)]
    return rounded, max(w * abs(r) for w, r in zip(weights, rest, strict=True))


def literal(value: float) -> str:
    """Spells a float by its bits, which shows trailing zeros and cannot be misrounded."""
    (bits,) = struct.unpack("<Q", struct.pack("<d", value))
    return f"f64::from_bits(0x{bits:019_x})"


def array(name: str, doc: str, values: list[float]) -> str:
    """Prints one constant array as rustfmt would."""
    comment = textwrap.fill(doc, 100, initial_indent="/// ", subsequent_indent="/// ")
    rows = "".join(f"    {literal(value)}, // {value!r}\n" for value in values)
    return f"{comment}\npub const {name}: [f64; {len(values)}] = [\n{rows}];\n"


def polynomial(
    name: str,
    form: str,
    target: Callable[[Real], Real],
    weight: Callable[[Real], Real],
    interval: tuple[Real, Real],
    terms: int,
) -> str:
    """Fits and prints one polynomial."""
    coefficients, error = fit(target, weight, interval, terms)
    doc = f"`{form}`, with error 2^{float(mp.log(error, 2)):.1f}."
    return array(name, doc, coefficients)


def odd_polynomial(
    name: str, function: Callable[[Real], Real], limit: Real, terms: int
) -> str:
    """Fits `function(x) = x + x^3 P(x^2)` up to `limit`."""
    return polynomial(
        name,
        f"{name.lower()}(x) = x + x^3 P(x^2)",
        lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / function(mp.sqrt(z)),
        (mp.zero, limit**2),
        terms,
    )


def split(name: str, what: str, value: Real, widths: list[int]) -> str:
    """Prints `value` as a sum of floats with the given numbers of significant bits."""
    parts: list[float] = []
    for width in widths:
        with mp.workprec(width):
            parts.append(float(+value))
        value -= parts[-1]
    return array(name, f"{what} as a sum, in parts of {widths} bits.", parts)


def two_over_pi_chunks() -> str:
    """Prints the binary expansion of 2/pi that reduces the largest angles."""
    with mp.workprec(CHUNK_BITS * (CHUNKS + 2)):
        digits = int(mp.ldexp(2 / mp.pi, CHUNK_BITS * CHUNKS))
    shifts = (CHUNK_BITS * i for i in reversed(range(CHUNKS)))
    chunks = [float((digits >> shift) % 2**CHUNK_BITS) for shift in shifts]
    doc = f"The digits of 2/pi after the point, in base 2^{CHUNK_BITS}."
    return array("TWO_OVER_PI_CHUNKS", doc, chunks)


def exponentials() -> Iterator[str]:
    """Yields the constants of exp, tanh and the second half of power."""
    limit = mp.ln2 / 2 * 1.0001

    def tail(x: Real) -> Real:
        return (mp.expm1(x) - x) / x**2

    yield split("LN_2", "ln(2)", +mp.ln2, [53, 53])
    yield polynomial(
        "EXP",
        "exp(x) = 1 + x + x^2 P(x)",
        tail,
        lambda x: x**2 / mp.exp(x),
        (-limit, limit),
        10,
    )
    yield polynomial(
        "EXP_MINUS_ONE",
        "exp(x) - 1 = x + x^2 P(x)",
        tail,
        lambda x: x**2 / mp.expm1(x),
        (-limit, limit),
        11,
    )


def logarithms() -> Iterator[str]:
    """Yields the constants of the logarithms and the first half of power."""
    interval = (mp.zero, ((math.sqrt(2) - 1) / (mp.sqrt(2) + 1) * 1.0001) ** 2)

    def ratio(z: Real) -> Real:
        return 2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z)

    # 42 bits times an 11-bit exponent is exact.
    yield split("LN_2_SHORT", "ln(2)", +mp.ln2, [42, 53])
    yield split("LOG10_2_SHORT", "log10(2)", mp.log10(2), [42, 53])
    yield split("LOG2_E", "log2(e)", 1 / mp.ln2, [53, 53])
    yield split("LOG10_E", "log10(e)", 1 / mp.ln10, [53, 53])
    yield split("TWO_THIRDS", "2/3", mp.mpf(2) / 3, [53, 53])
    yield polynomial(
        "LOG",
        "2 atanh(s) = 2s + s^3 P(s^2)",
        lambda z: (ratio(z) - 2) / z,
        lambda z: z / ratio(z),
        interval,
        7,
    )
    yield polynomial(
        "LOG_PRECISE",
        "2 atanh(s) = 2s + 2/3 s^3 + s^5 P(s^2)",
        lambda z: (ratio(z) - 2 - 2 * z / 3) / z**2,
        lambda z: z**2 / ratio(z),
        interval,
        8,
    )


def trigonometry() -> Iterator[str]:
    """Yields the constants of the circular functions and their inverses."""
    # The quadrant comes from a rounded 2/pi, so large angles overshoot pi/4 a little.
    limit = mp.pi / 4 + 0.001
    yield split("HALF_PI", "pi/2", mp.pi / 2, [53, 53, 53])
    yield two_over_pi_chunks()
    yield odd_polynomial("SIN", mp.sin, limit, 6)
    yield polynomial(
        "COS",
        "cos(x) = 1 - x^2/2 + x^4 P(x^2)",
        lambda z: (mp.cos(mp.sqrt(z)) - 1 + z / 2) / z**2,
        lambda z: z**2 / mp.cos(mp.sqrt(z)),
        (mp.zero, limit**2),
        6,
    )
    yield odd_polynomial("ASIN", mp.asin, mp.mpf(0.5), 12)
    yield odd_polynomial("ATAN", mp.atan, mp.mpf(0.5), 12)


def main() -> None:
    """Rewrites the Rust file."""
    mp.prec = 400
    items = [HEADER, *exponentials(), *logarithms(), *trigonometry()]
    TARGET.write_text("\n".join(items))


if __name__ == "__main__":
    main()
