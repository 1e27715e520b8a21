"""Functions and patterns of text."""

from ..tree import (
    Form,
)
from .catalog import Catalog
from .operands import (
    BOOLEAN,
    INT,
    TEXT,
)


def add_text(catalog: Catalog) -> None:
    add = catalog.add
    add(4, [Form("||", "({0} || {1})", (TEXT, TEXT), TEXT)])
    add(1.5, (Form("concat", "concat({0}, {1})", (TEXT, t), TEXT) for t in (TEXT, INT)))
    add(
        8,
        (
            Form(
                template.partition("(")[0],
                template,
                (TEXT,) * (1 + ("{1}" in template)),
                TEXT,
            )
            for template in (
                "upper({0})",
                "lower({0})",
                "trim({0})",
                "ltrim({0}, 'a')",
                "rtrim({0})",
                "reverse({0})",
                "substr({0}, 2)",
                "substring({0} FROM 0 FOR 3)",
                "left({0}, 2)",
                "right({0}, -1)",
                "replace({0}, 'a', {1})",
                "lpad({0}, 4, 'xy')",
                "repeat({0}, 2)",
                "split_part({0}, ',', 2)",
                "concat_ws('-', {0}, {1})",
                "regexp_replace({0}, '[ab]+', 'x')",
                "translate({0}, 'ab', 'c')",
            )
        ),
    )
    add(1, [Form("left", "left({0}, {1} % 4)", (TEXT, INT), TEXT)])
    add(
        2,
        [
            Form("length", "length({0})", (TEXT,), INT),
            Form("strpos", "strpos({0}, {1})", (TEXT, TEXT), INT),
            Form("ascii", "ascii({0})", (TEXT,), INT),
        ],
    )
    add(
        3,
        (
            Form(
                "LIKE",
                f"({{0}} {op} {pattern})",
                (TEXT,) * (1 + (pattern == "{1}")),
                BOOLEAN,
            )
            for op in ("LIKE", "NOT LIKE", "ILIKE")
            for pattern in (
                "'a%'",
                "'%b'",
                "'%'",
                "'_'",
                "'a_c'",
                "'%a%'",
                "''",
                "'a'",
                "{1}",
            )
        ),
    )
    # DuckDB's SIMILAR TO takes a plain regular expression.
    add(
        1.5,
        (
            Form(
                "SIMILAR TO",
                f"({{0}} {negation}SIMILAR TO '{pattern}')",
                (TEXT,),
                BOOLEAN,
                f"({negation}regexp_full_match({{0}}, '(?s){regex}'))",
            )
            for negation in ("", "NOT ")
            for pattern, regex in (
                ("a%", "a.*"),
                ("(a|b)_", "(a|b)."),
                ("a|b", "a|b"),
                ("[a-c]+", "[a-c]+"),
                ("a.c", "a[.]c"),
                ("_", "."),
            )
        ),
    )
    add(
        0.5,
        (
            Form(
                "~",
                f"({{0}} ~ '{regex}')",
                (TEXT,),
                BOOLEAN,
                f"regexp_matches({{0}}, '{regex}')",
            )
            for regex in ("^a", "b$", "^(a|ab)$", "[0-9]", "")
        ),
    )
    add(0.5, [Form("starts_with", "starts_with({0}, {1})", (TEXT, TEXT), BOOLEAN)])
