"""Prints arguments of the kernel math functions with their true values, from mpmath.

The tests' fixture:

    python scripts/math_cases.py 40 > crates/kernel/src/math/cases.txt

A measurement of each function's worst error:

    python scripts/math_cases.py 200000 > /tmp/cases.txt
    MATH_CASES=/tmp/cases.txt cargo test -p manylane-kernel true_value -- --nocapture
"""

import argparse
import math
import random
import sys
from collections.abc import Callable, Iterator
from fractions import Fraction
from itertools import islice

from mpmath import mp

Arguments = tuple[float, ...]

LARGEST = sys.float_info.max
SMALLEST = 5e-324

rng = random.Random(1)


def uniform(start: float, end: float) -> float:
    """Unlike `random.uniform`, leaves no pattern in the low bits of small results."""
    return float(start + (end - start) * mp.ldexp(rng.getrandbits(100), -100))


def spread(lowest: int, highest: int) -> float:
    """A positive float whose binary exponent is uniform in the given range."""
    return math.ldexp(uniform(1, 2), rng.randint(lowest, highest))


def signed(x: float) -> float:
    """`x` with a random sign."""
    return rng.choice([x, -x])


def near(x: float) -> float:
    """A float at any relative distance from `x` up to a quarter."""
    return x + x * signed(spread(-54, -3))


def near_right_angles(exponent: int) -> float:
    """A float below 2^exponent that is unusually close to a multiple of pi/2."""
    ulp = exponent - 53
    with mp.workprec(1400):
        quadrants = Fraction(int(mp.ldexp(2 / mp.pi, ulp + 300)), 2**300)
    return math.ldexp(quadrants.limit_denominator(2**53 - 1).denominator, ulp)


def exp() -> Iterator[Arguments]:
    """Both ends of the range, and the edges of the reduced interval."""
    yield from [(709.782712893384,), (-745.1332191019411,), (-708.3964185322642,)]
    while True:
        yield (uniform(-745, 709.7),)
        yield (uniform(-745, -707),)
        yield (signed(spread(-60, 5)),)
        yield (near(math.log(2) * (rng.randint(-20, 20) + 0.5)),)


def log() -> Iterator[Arguments]:
    """Every exponent, and the neighbourhood of 1 where the result cancels."""
    yield from [(SMALLEST,), (LARGEST,), (1 - 2**-53,), (1 + 2**-52,)]
    while True:
        yield (spread(-1074, 1023),)
        yield (uniform(0.25, 4),)
        yield (near(1),)
        yield (uniform(0.65, 1.5),)


def power() -> Iterator[Arguments]:
    """Results of every size, most from bases near 1, which strain the logarithm."""
    yield from [(1 + 2**-52, 3e18), (1 - 2**-53, 6e18), (SMALLEST, -0.9)]
    while True:
        for base in [spread(-1074, 1023), near(1), uniform(0.65, 1.5)]:
            if base != 1:
                yield base, uniform(-745, 709.7) / math.log(base)
        yield -spread(-10, 10), float(rng.randint(-60, 60))
        yield uniform(0, 100), uniform(-5, 5)


def circular() -> Iterator[Arguments]:
    """Both reductions, the boundary between them and their worst cancellations."""
    yield from [(math.ldexp(6381956970095103, 797),), (LARGEST,), (2.0**42,)]
    while True:
        yield (uniform(-10, 10),)
        yield (signed(spread(-30, 44)),)
        yield (signed(spread(42, 1023)),)
        yield (near(math.pi / 4 * rng.randint(1, 8)),)
        yield (near_right_angles(rng.randint(1, rng.choice([43, 1023]))),)


def asin() -> Iterator[Arguments]:
    """The whole domain, the fold at 1/2 and the steep ends."""
    while True:
        yield (uniform(-1, 1),)
        yield (signed(near(0.5)),)
        yield (signed(1 - spread(-53, -2)),)
        yield (signed(spread(-60, -1)),)


def atan() -> Iterator[Arguments]:
    """Every octant, and the boundaries between the reductions."""
    while True:
        yield (uniform(-4, 4),)
        yield (signed(near(rng.choice([0.5, 1, 2]))),)
        yield (signed(spread(-60, 60)),)


def atan2() -> Iterator[Arguments]:
    """The slopes of atan at every scale, and unrelated sides."""
    yield from [(LARGEST, LARGEST), (SMALLEST, -SMALLEST), (SMALLEST, 0.7)]
    for (slope,) in atan():
        run = signed(spread(-1074, 1020))
        if 0 < abs(slope * run) < LARGEST:
            yield slope * run, run
        yield uniform(-1, 1), uniform(-1, 1)
        yield signed(spread(-1074, 1023)), signed(spread(-1074, 1023))


def tanh() -> Iterator[Arguments]:
    """From where it is linear to where it is flat."""
    while True:
        yield (uniform(-1, 1),)
        yield (uniform(-21, 21),)
        yield (signed(spread(-60, 4)),)


FUNCTIONS: dict[str, Callable[[], Iterator[Arguments]]] = {
    "exp": exp,
    "ln": log,
    "log2": log,
    "log10": log,
    "power": power,
    "sin": circular,
    "cos": circular,
    "tan": circular,
    "asin": asin,
    "acos": asin,
    "atan": atan,
    "atan2": atan2,
    "tanh": tanh,
}


def case(name: str, arguments: Arguments) -> str:
    """One line: the high part is a float, and the low part is counted in ULP."""
    true = mp.log(arguments[0], 2) if name == "log2" else getattr(mp, name)(*arguments)
    high = float(true)
    neighbour = math.nextafter(high, math.inf if true > high else -math.inf)
    low = float((true - high) / abs(neighbour - high))
    return " ".join([name, *map(repr, arguments), repr(high), f"{low:.4f}"])


def main() -> None:
    """Prints the cases."""
    parser = argparse.ArgumentParser(description="Prints test cases for math.")
    parser.add_argument("count", type=int, help="cases per function")
    count = parser.parse_args().count
    mp.prec = 120
    print("# From scripts/math_cases.py: function, arguments, result, its lack in ULP.")
    for name, arguments in FUNCTIONS.items():
        for chosen in islice(arguments(), count):
            print(case(name, chosen))


if __name__ == "__main__":
    main()
