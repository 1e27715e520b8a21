"""The differences from PostgreSQL that remain. None is another value. `docs/answers.md` has them as a table."""

import re
from dataclasses import dataclass

from .compare import Difference, Verdict
from .forms import Form


@dataclass(frozen=True)
class Known:
    """`form` is searched for in a form's text, and `message` in the error of the engine that has one."""

    reason: str
    form: str
    message: str
    # Whether DuckDB's value can be compared with ours. It may lack the form, or print other text.
    asks_duckdb: bool = True

    def names(self, form: Form) -> bool:
        return bool(re.search(self.form, str(form)))

    def covers(self, difference: Difference, error: object) -> bool:
        return self.names(difference.form) and bool(re.search(self.message, str(error)))


# manylane gives an error, and PostgreSQL a value.
REFUSED = [
    Known(
        "a result beyond the range of its type",
        r"^(sum|avg|factorial|lcm)|[*/]|^SMALLINT <<",
        "(?i)overflow|Can't cast value",
    ),
    Known(
        "a rare operator", r"^(@|~|\|+/) |@@|~[<>]=?~", "not (implemented|supported)"
    ),
    Known(
        "a time or an interval beyond its range",
        "TIME|DATE|INTERVAL|^to_timestamp",
        "out of range|(?i:overflow)",
    ),
    Known(
        "a DECIMAL that is NaN or has too many digits",
        r"^CAST.* AS DECIMAL",
        "NaN|Cannot cast string",
    ),
    Known(
        "the time 24:00, and a leap second",
        r"^make_time|TEXT AS TIME\)",
        "no time|no valid time",
    ),
    Known(
        "a field or a zone that is invalid, for NULL",
        r"^(date_|extract|timezone)",
        "has no|no time zone|no months",
    ),
    Known(
        "percentiles of intervals, or of several or no fractions",
        "^percentile_cont",
        "No function|fraction",
    ),
    Known("a zone such as '+02', whose sign is ambiguous", "^timezone", "ambiguous"),
    Known("to_char of a number", r"^to_char", "to_char takes"),
    Known("a hypothetical rank", r"^\w+\(1\) WITHIN GROUP", "Invalid function"),
    Known("a window's argument from a column", r"^(lag|lead|nth_value)", "(?i)literal"),
    Known("a NULL count", r"^ntile\(NULL|^array_position", "NULL"),
    Known(
        "string_agg of bytes, or with a separator from a column",
        "^string_agg",
        "BYTEA|literal",
    ),
    Known("LIKE on bytes", r"BYTEA !?~~", "LIKE|no text"),
    Known(
        "a pattern that ends in its escape",
        r"LIKE .* ESCAPE|^like_escape",
        "ends in its escape",
    ),
    Known(
        "back references, \\b and collating elements",
        r"^\(TEXT ~",
        "regular expression",
    ),
]

# PostgreSQL gives an error, and manylane the value that DuckDB gives.
ACCEPTED = [
    Known(
        "a float that is infinite, zero or NaN",
        "DOUBLE|REAL|DECIMAL",
        "out of range|overflow|logarithm|square root|negative|division by zero",
    ),
    Known("a result beyond INTEGER", r"^(gcd|lcm)", "integer out of range"),
    Known("a position beyond INTEGER", r"^overlay", "integer out of range", False),
    Known("a clock's field of a date", r"^extract.*DATE", "not supported"),
    Known("the clock of a timestamp's text", r"TEXT AS TIME\)", "invalid input"),
    Known("bins of months", r"^date_bin", "containing months", False),
    Known(
        "a cast between a time and a number",
        r"^CAST.*(DATE|TIME|INTERVAL)",
        r"cannot cast.*(int\b|integer|real|double|numeric)",
        False,
    ),
    Known("a cast between BOOLEAN and a number", r"^CAST.*BOOLEAN", "cannot cast"),
    Known("a LIKE pattern that ends in a backslash", "LIKE|~~", "must not end with"),
    Known("the character 0", r"^(chr|convert_from)", "null character|0x00", False),
    Known("arrays of arrays of any lengths", r"^array_agg", "cannot accumulate", False),
]


def explanation(difference: Difference) -> Known | None:
    if difference.verdict is Verdict.REFUSED:
        entries, error = REFUSED, difference.manylane
    elif difference.verdict is Verdict.ACCEPTED:
        entries = [
            one for one in ACCEPTED if difference.is_duckdbs or not one.asks_duckdb
        ]
        error = difference.postgres
    else:
        return None
    return next((entry for entry in entries if entry.covers(difference, error)), None)
