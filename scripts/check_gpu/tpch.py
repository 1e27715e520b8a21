"""TPC-H's eight tables, with the columns and types of tpchgen's.

Keys, dates, prices and categories follow the specification's distributions, so that every query has
rows. The values are not dbgen's, and free text is drawn from a pool of phrases.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# A NumPy array of integers.
Integers = Any

# With fewer rows, some queries find none.
LEAST_SCALE = 0.01

# In days from 1970: 1992-01-01, 1998-08-02 and 1995-06-17.
FIRST_ORDER, LAST_ORDER, TODAY = 8035, 10440, 9298

REGIONS = ("AFRICA", "AMERICA", "ASIA", "EUROPE", "MIDDLE EAST")
NATIONS = {
    "ALGERIA": 0, "ARGENTINA": 1, "BRAZIL": 1, "CANADA": 1, "EGYPT": 4, "ETHIOPIA": 0, "FRANCE": 3,
    "GERMANY": 3, "INDIA": 2, "INDONESIA": 2, "IRAN": 4, "IRAQ": 4, "JAPAN": 2, "JORDAN": 4, "KENYA": 0,
    "MOROCCO": 0, "MOZAMBIQUE": 0, "PERU": 1, "CHINA": 2, "ROMANIA": 3, "SAUDI ARABIA": 4, "VIETNAM": 2,
    "RUSSIA": 3, "UNITED KINGDOM": 3, "UNITED STATES": 1,
}  # fmt: skip
COLOURS = """almond antique aquamarine azure beige bisque black blanched blue blush brown burlywood
burnished chartreuse chiffon chocolate coral cornflower cornsilk cream cyan dark deep dim dodger drab
firebrick floral forest frosted gainsboro ghost goldenrod green grey honeydew hot indian ivory khaki lace
lavender lawn lemon light lime linen magenta maroon medium metallic midnight mint misty moccasin navajo
navy olive orange orchid pale papaya peach peru pink plum powder puff purple red rose rosy royal saddle
salmon sandy seashell sienna sky slate smoke snow spring steel tan thistle tomato turquoise violet wheat
white yellow"""
PROSE = """about above accounts across after against along among are asymptotes blithely bold cajole
carefully daring deposits dolphins even excuses express final fluffily foxes furiously haggle ideas
instructions ironic nag packages pending pinto platelets quickly regular requests silent sleep slyly
special the theodolites unusual use wake"""
TYPES = (
    "STANDARD SMALL MEDIUM LARGE ECONOMY PROMO",
    "ANODIZED BURNISHED PLATED POLISHED BRUSHED",
    "TIN NICKEL BRASS STEEL COPPER",
)
CONTAINERS = ("SM LG MED JUMBO WRAP", "CASE BOX BAG JAR PKG PACK CAN DRUM")
SEGMENTS = ("AUTOMOBILE", "BUILDING", "FURNITURE", "MACHINERY", "HOUSEHOLD")
PRIORITIES = ("1-URGENT", "2-HIGH", "3-MEDIUM", "4-NOT SPECIFIED", "5-LOW")
INSTRUCTIONS = ("DELIVER IN PERSON", "COLLECT COD", "NONE", "TAKE BACK RETURN")
MODES = ("REG AIR", "AIR", "RAIL", "SHIP", "TRUCK", "MAIL", "FOB")

# The most distinct phrases in a column. It is well above what a table in memory keeps as a dictionary.
PHRASES = 200_000


def _money(cents: Integers) -> pa.Array:
    words = np.stack([cents, cents >> 63], axis=1).astype(np.int64)
    return pa.Array.from_buffers(
        pa.decimal128(15, 2), len(cents), [None, pa.py_buffer(words)]
    )


def _date(days: Integers) -> pa.Array:
    return pa.array(days.astype(np.int32), pa.date32())


def _digits(numbers: Integers) -> pa.Array:
    return pa.array(numbers).cast(pa.string())


def _numbered(prefix: str, numbers: Integers) -> pa.Array:
    return pc.binary_join_element_wise(
        prefix, pc.utf8_lpad(_digits(numbers), 9, "0"), "#"
    )


def _combinations(lists: Sequence[str]) -> list[str]:
    return [" ".join(words) for words in product(*map(str.split, lists))]


def _price(part: Integers) -> Integers:
    return 90_000 + part // 10 % 20_001 + 100 * (part % 1000)


def _table(prefix: str, **columns: object) -> pa.Table:
    table = pa.table({f"{prefix}_{name}": column for name, column in columns.items()})
    fields = [
        pa.field(
            field.name,
            pa.string_view() if pa.types.is_string(field.type) else field.type,
            False,
        )
        for field in table.schema
    ]
    return table.cast(pa.schema(fields))


class Generator:
    def __init__(self, scale: float, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.suppliers = round(10_000 * scale)
        self.customers = 15 * self.suppliers
        self.parts = 20 * self.suppliers

    def tables(self) -> Iterator[tuple[str, pa.Table]]:
        """A large table comes in several pieces, which follow each other."""
        yield (
            "region",
            _table(
                "r", regionkey=np.arange(5), name=REGIONS, comment=self._prose(5, 10)
            ),
        )
        yield (
            "nation",
            _table(
                "n",
                nationkey=np.arange(25),
                name=list(NATIONS),
                regionkey=list(NATIONS.values()),
                comment=self._prose(25, 10),
            ),
        )
        yield "supplier", self._supplier()
        yield "customer", self._customer()
        yield "part", self._part()
        yield "partsupp", self._partsupp()
        orders, piece = 10 * self.customers, 250_000
        for start in range(0, orders, piece):
            yield from self._orders(np.arange(start, min(start + piece, orders)))

    def _between(self, least: int, greatest: int, rows: int) -> Integers:
        return self.rng.integers(least, greatest, rows, endpoint=True)

    def _choose(self, choices: Sequence[str], rows: int) -> pa.Array:
        return pa.array(choices).take(self.rng.integers(0, len(choices), rows))

    def _words(self, vocabulary: str, rows: int, count: int) -> pa.Array:
        words = (self._choose(vocabulary.split(), rows) for _ in range(count))
        return pc.binary_join_element_wise(*words, " ")

    def _prose(self, rows: int, words: int) -> pa.Array:
        phrases = self._words(PROSE, min(rows, PHRASES), words)
        return phrases.take(np.arange(rows) % len(phrases))

    def _party(self, title: str, rows: int) -> dict[str, object]:
        """The columns that suppliers and customers share. Even a few rows have every nation."""
        nations = self.rng.permutation(rows) % len(NATIONS)
        phone = [
            nations + 10,
            *(self._between(low, 10 * low - 1, rows) for low in (100, 100, 1000)),
        ]
        return {
            "name": _numbered(title, np.arange(1, rows + 1)),
            "address": self._words(COLOURS, rows, 4),
            "nationkey": nations,
            "phone": pc.binary_join_element_wise(*map(_digits, phone), "-"),
            "acctbal": _money(self._between(-99_999, 999_999, rows)),
        }

    def _supplier(self) -> pa.Table:
        rows = self.suppliers
        keys = np.arange(1, rows + 1)
        comments = pc.if_else(
            keys % 2000 == 7, "even Customer final Complaints nag", self._prose(rows, 8)
        )
        return _table(
            "s", suppkey=keys, **self._party("Supplier", rows), comment=comments
        )

    def _customer(self) -> pa.Table:
        rows = self.customers
        return _table(
            "c",
            custkey=np.arange(1, rows + 1),
            **self._party("Customer", rows),
            mktsegment=self._choose(SEGMENTS, rows),
            comment=self._prose(rows, 10),
        )

    def _part(self) -> pa.Table:
        rows = self.parts
        keys, makers = np.arange(1, rows + 1), self._between(1, 5, rows)
        return _table(
            "p",
            partkey=keys,
            name=self._words(COLOURS, rows, 5),
            mfgr=pc.binary_join_element_wise("Manufacturer", _digits(makers), "#"),
            brand=pc.binary_join_element_wise(
                "Brand", _digits(10 * makers + self._between(1, 5, rows)), "#"
            ),
            type=self._choose(_combinations(TYPES), rows),
            size=self._between(1, 50, rows).astype(np.int32),
            container=self._choose(_combinations(CONTAINERS), rows),
            retailprice=_money(_price(keys)),
            comment=self._prose(rows, 2),
        )

    def _supplier_of(self, part: Integers, which: Integers) -> Integers:
        """One of a part's four suppliers."""
        shift = (part - 1) // self.suppliers
        return (part + shift + which * (self.suppliers // 4)) % self.suppliers + 1

    def _partsupp(self) -> pa.Table:
        rows = 4 * self.parts
        parts, which = np.divmod(np.arange(4, rows + 4), 4)
        return _table(
            "ps",
            partkey=parts,
            suppkey=self._supplier_of(parts, which),
            availqty=self._between(1, 9999, rows).astype(np.int32),
            supplycost=_money(self._between(100, 100_000, rows)),
            comment=self._prose(rows, 16),
        )

    def _orders(self, numbers: Integers) -> Iterator[tuple[str, pa.Table]]:
        count = len(numbers)
        # Only a quarter of the keys are used.
        keys = numbers // 8 * 32 + numbers % 8 + 1
        dates, lengths = (
            self._between(FIRST_ORDER, LAST_ORDER, count),
            self._between(1, 7, count),
        )
        # Q18 looks for orders so large that a small table would have none.
        lengths[0] = 7
        starts, rows = lengths.cumsum() - lengths, int(lengths.sum())
        quantities = self._between(1, 50, rows)
        quantities[:7] = self._between(44, 50, 7)

        parts = self._between(1, self.parts, rows)
        prices = quantities * _price(parts)
        discounts, taxes = self._between(0, 10, rows), self._between(0, 8, rows)
        ordered = dates.repeat(lengths)
        shipped = ordered + self._between(1, 121, rows)
        received = shipped + self._between(1, 30, rows)
        is_open = (shipped > TODAY).astype(np.int64)
        lineitem = _table(
            "l",
            orderkey=keys.repeat(lengths),
            partkey=parts,
            suppkey=self._supplier_of(parts, self._between(0, 3, rows)),
            linenumber=(np.arange(rows) - starts.repeat(lengths) + 1).astype(np.int32),
            quantity=_money(100 * quantities),
            extendedprice=_money(prices),
            discount=_money(discounts),
            tax=_money(taxes),
            returnflag=pa.array(["R", "A", "N"]).take(
                np.where(received > TODAY, 2, self._between(0, 1, rows))
            ),
            linestatus=pa.array(["F", "O"]).take(is_open),
            shipdate=_date(shipped),
            commitdate=_date(ordered + self._between(30, 90, rows)),
            receiptdate=_date(received),
            shipinstruct=self._choose(INSTRUCTIONS, rows),
            shipmode=self._choose(MODES, rows),
            comment=self._prose(rows, 4),
        )
        yield "lineitem", lineitem

        open_lines = np.add.reduceat(is_open, starts)
        # Every third customer has no orders.
        buyers = self.rng.integers(0, self.customers // 3 * 2, count)
        orders = _table(
            "o",
            orderkey=keys,
            custkey=buyers // 2 * 3 + buyers % 2 + 1,
            orderstatus=pa.array(["F", "P", "O"]).take(
                np.sign(open_lines) + (open_lines == lengths)
            ),
            totalprice=_money(
                np.add.reduceat(
                    prices * (100 - discounts) * (100 + taxes) // 10_000, starts
                )
            ),
            orderdate=_date(dates),
            orderpriority=self._choose(PRIORITIES, count),
            clerk=_numbered(
                "Clerk", self._between(1, max(1000, self.suppliers // 10), count)
            ),
            shippriority=np.zeros(count, np.int32),
            comment=self._prose(count, 7),
        )
        yield "orders", orders
