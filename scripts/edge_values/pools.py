"""The edge values of each type, and of the parameters that have a language of their own."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Pool:
    """Values as text, with a type that all three engines can cast them to. NULL is added."""

    type: str
    texts: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.texts) + 1

    def sql(self, place: int) -> str:
        text = quote(self.texts[place]) if place < len(self.texts) else "NULL"
        return f"CAST({text} AS {self.type})"


def quote(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def words(type_name: str, text: str) -> Pool:
    return Pool(type_name, tuple(text.split()))


def texts(*values: str) -> Pool:
    return Pool("TEXT", values)


_SMALL = "0 1 -1 2 -2 3 7 -7 10 31 32 64"
_FLOATS = "0 -0.0 1 -1 0.5 -0.5 1.5 2.5 -2.5 0.1 3 -8 100 1e-5 NaN Infinity -Infinity"
_CLOCKS = (
    "1970-01-01 00:00:00",
    "1969-12-31 23:59:59.999999",
    "2000-02-29 12:00:00.5",
    "2021-01-03 00:00:00",
    "2024-01-31 23:59:59",
    "2024-12-30 01:02:03.000456",
    "1900-03-01 06:00:00",
    "0001-01-01 00:00:00",
    "9999-12-31 23:59:59.999999",
)

# By PostgreSQL's names.
TYPES = {
    "bool": words("BOOLEAN", "true false"),
    "int2": words("SMALLINT", f"{_SMALL} 32767 -32768"),
    "int4": words("INTEGER", f"{_SMALL} 65536 2147483647 -2147483648"),
    "int8": words(
        "BIGINT",
        f"{_SMALL} 4294967296 9007199254740993 9223372036854775807 -9223372036854775808",
    ),
    "numeric": words(
        "DECIMAL(18,4)",
        "0 1 -1 0.5 -0.5 1.5 2.5 -2.5 0.0001 0.1 3 -8 100 1234.5678 32767.5"
        " 99999999999999.9999 -99999999999999.9999",
    ),
    "float4": words("REAL", f"{_FLOATS} 1e6 16777216 2147483648 3.4e38 1e-45"),
    "float8": words(
        "DOUBLE PRECISION",
        f"{_FLOATS} 710 1e15 2147483647.5 9223372036854775808 1.7e308 5e-324",
    ),
    "text": texts(
        *("", " ", "a", "A", "ab", "aa", "aaa", "abcabc", " a b ", "a,b,,c", ","),
        *("%", "_", "a\\b", "a\nb", "it's 1st_of-ALL", "é", "e\u0301😀", "ßﬁİ ΑΣ ǆᾳ"),
    ),
    "bytea": Pool(
        "BYTEA", ("", "a", "\\x00", "\\x5c27", "\\xc3a9", "\\xff00fe", "x" * 57)
    ),
    "date": Pool("DATE", tuple(clock[:10] for clock in _CLOCKS)),
    "time": words("TIME", "00:00:00 00:00:00.000001 12:30:45.5 23:59:59.999999"),
    "timestamp": Pool("TIMESTAMP", _CLOCKS),
    "timestamptz": Pool(
        "TIMESTAMPTZ", (*(f"{c}+00" for c in _CLOCKS), "2024-03-10 02:30:00-05:30")
    ),
    "interval": Pool(
        "INTERVAL",
        (
            *("0 seconds", "1 day", "24 hours", "-36 hours", "1 month", "30 days"),
            *("-13 months", "1 month -1 day", "0.000001 seconds", "100 years"),
            "1 year 2 months 3 days 4 hours 5 minutes 6.5 seconds",
        ),
    ),
    "_int4": words("INTEGER[]", "{} {1} {NULL} {1,2,1} {1,NULL} {1,2} {3,NULL,-1,2}"),
    "_float8": words(
        "DOUBLE PRECISION[]", "{} {0} {-0.0} {NaN} {1,NULL} {2.5,1e15,NaN,-Infinity}"
    ),
    "_text": Pool(
        "TEXT[]",
        ("{}", "{a}", '{""}', "{a,NULL,a}", '{"a b","NULL",",","\\"","\\\\",é}'),
    ),
}

# For a length that is allocated, or a number of digits.
COUNTS = words("INTEGER", "0 1 -1 2 -2 3 5 20")
# Without the least integer, whose negation overflows in PostgreSQL's `right`.
LENGTHS = words("INTEGER", "0 1 -1 2 -2 3 -7 2147483647 -2147483647")
CODE_POINTS = words("INTEGER", "0 -1 1 65 127 128 233 55296 65535 1114111 1114112")
# Sums and moments of these do not depend on their order, beyond rounding.
TERMS = {
    name: words(TYPES[name].type, "0 -0.0 1 -1 2.5 0.125 100 NaN Infinity -Infinity")
    for name in ("float4", "float8")
}
# Without -0, since an aggregate may keep either of two equal arrays.
FLOAT_ARRAYS = words(
    "DOUBLE PRECISION[]", "{} {0} {NaN} {1,NULL} {1,2} {1e15,-Infinity}"
)

# Text that a cast may or may not read.
READABLE = {
    "bool": texts("t", "TRUE", " yes ", "of", "on", "o", "n", "0", "1", "2", "", "tx"),
    "number": texts(
        *("0", "-0", "+7", " 12 ", "007", "1.5", "-2.5", ".5", "5.", "1e3", "1E-2"),
        *("32768", "2147483648", "9223372036854775808", "1e39", "1e400", "1e-400"),
        *("", "-", "1 2", "1,5", "abc", "NaN", "inf", "-Infinity", "0.00005"),
    ),
    "bytea": texts(
        *("", "é", "\\x", "\\x0aFF", "\\x0a ff", "\\x0", "\\xzz", "\\\\", "\\001", "\\")
    ),
    "clock": texts(
        *("2024-02-29", "2023-02-29", "2024-2-9", " 2024-01-01 ", "20240131", ""),
        *("2024-01-01 10:05", "2024-01-01T10:05:06.1234567", "2024-01-01 24:00:00"),
        *("2024-01-01 23:59:60", "2024-01-01 10:00:00+02", "2024-01-01 10:00:00Z"),
        *("2024-13-01", "0000-01-01", "10:05", "1:02:03", "24:00:00", "25:00", "abc"),
    ),
    "interval": texts(
        *("1 day", "1.5 days", "1.5 months", "-1 year 2 mons", "1 week", "90 min", "5"),
        *("01:02:03", "1 day -01:00", "2 days ago", "P1DT2H", "1-2", "", "1 eon"),
    ),
    "array": texts(
        *("{}", "{ }", "{1}", ' { 1 , "2" } ', "{null,1}", '{"NULL"}', "{1,}", "{,}"),
        *("{1", "1", "", "{1}x", "{a b}", "{\\1}", '{1"2"}', "{1.5}"),
    ),
}

SUBJECTS = texts(
    *("", "a", "ab", "abcd", "aaa", "abab", "Ab1 cD_2", "a\nb", "é٣ ß", "a.b", "[a]{"),
    *("a%b", "a_b", "a\\b", "a#b", "ς", "İ", "abc01234xyz"),
)
LIKE_PATTERNS = texts(
    *("", "%", "%%", "_", "a", "A%", "%b", "%b%", "a_b", "a%b", "a\\%b", "a\\_b", "__"),
    *("a\\\\b", "a\\b", "a#%b", "a##b", "a.b", "[a]%", "É%", "Σ", "i", "%\\%%", "a\\"),
)
SIMILAR_PATTERNS = texts(
    *("", "%", "_", "a", "a%", "a|ab", "(a|b)*", "a+", "a{2,}", "a?b?", "[a-c]+", "("),
    *("[^a]%", "a.b", "a_b", "a\\%b", "a#%b", "a\\\\b", "^a$", "a[%_]b", "%\\d%", "*"),
    *("[[:alpha:]]+", '%#"b#"%', 'a\\"b*\\"%', '%#"[0-9]+#"%'),
)
ESCAPES = texts("#", "\\", "", "é", "ab")
REGEXES = texts(
    *(
        "",
        "a",
        "^a",
        "b$",
        "^$",
        ".",
        ".*",
        "a.b",
        "b*",
        "a|ab|abc",
        "(a)(x)?(b)",
        "^b",
    ),
    *(
        "(a|ab)(c|bcd)?",
        "(a*)+",
        "(a+)*",
        "(ab|a)*",
        "(a|b){2}",
        "a*(ab)?",
        "a{2}",
        "a{",
    ),
    *(
        "a+?",
        "(.*?)(\\d+)(.*)",
        "(.*)(\\d+?)",
        "a.*?b|c",
        "(?:a|b)+?(.)",
        "(a*?)*",
        "A",
    ),
    *(
        "\\d",
        "\\w+",
        "\\W",
        "\\s",
        "\\mc",
        "b\\M",
        "\\ya",
        "\\Aa",
        "b\\Z",
        "\\.",
        "\\<",
    ),
    *(
        "[[:alpha:]]+",
        "[[:upper:]]",
        "[[:punct:]]",
        "[^a]",
        "[]a[]",
        "[a&&b]",
        "[\\d-]",
    ),
    *("a(?=b)", "(?<!a)b", "(?i)ab", "***=.", "\\x61", "\\u00e9", "a b # c"),
    *("(", ")", "[", "*", "a**", "[b-a]", "a{2,1}", "\\q", "\\"),
)
UNSUPPORTED_REGEXES = texts("(a)\\1", "\\b", "[[.a.]]")
FLAGS = texts("", "i", "g", "gi", "ic", "n", "p", "w", "s", "x", "q", "z")
REPLACEMENTS = texts("", "-", "[\\&]", "\\2\\1", "\\\\1", "$1", "\\0\\x\\")
PLACES = words("INTEGER", "1 2 3 0 -1 9")
ENCODINGS = texts("hex", "base64", "escape", "HEX", "none")
ENCODED = texts(
    *(
        "",
        "61",
        "6",
        "0aFF",
        "0a ff",
        "YQ==",
        "YQ",
        "YW\nJj",
        "Y===",
        "a\\000",
        "\\",
        "é",
    )
)

ZONES = texts("UTC", "America/New_York", "Asia/Kolkata", "+02", "Nowhere")
ZONE_OFFSETS = Pool("INTERVAL", ("0 seconds", "-5 hours", "330 minutes", "1 day"))

# Constants, each of which makes a form of its own.
FIELDS = (
    *("microseconds", "milliseconds", "second", "minute", "hour", "day", "week"),
    *("month", "quarter", "year", "decade", "century", "millennium"),
)
PARTS = (*FIELDS, "dow", "isodow", "doy", "isoyear", "epoch")
TIME_PATTERNS = (
    "YYYY-MM-DD HH24:MI:SS.US",
    "FMDay, FMDD Mon YY HH12 AM MS",
    'IYYY-IW-ID DDD Q "week" WW MONTH dy',
)
DATED = texts(
    *("2024-02-29 13:14:15", "2023-02-29 00:00:00", "2024-1-2 3:4:5", "2024-01-02", ""),
    *("0001-01-01 00:00:00", "9999-12-31 23:59:59", "2024-01-01 24:00:00", "abc"),
)
