"""A damaged file gives an error with its name, and never a panic or an abort."""

import datetime as dt
import io
import random
import re
import time
from decimal import Decimal

import footers
import psycopg
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

# Of this, the threads' stacks take about two.
MEMORY_CAP = "ulimit -d 4000000"

ROWS = range(40)
TABLE = pa.table(
    {
        "n": [n if n % 7 else None for n in ROWS],
        "s": [f"some longer text {n % 9}" if n % 5 else None for n in ROWS],
        "x": [n / 3 for n in ROWS],
        "b": [n % 3 == 0 for n in ROWS],
        "d": pa.array([Decimal(n) / 4 for n in ROWS], pa.decimal128(20, 2)),
        "t": [dt.datetime(2024, 1, 1 + n % 28, tzinfo=dt.UTC) for n in ROWS],
        "l": [list(range(n % 4)) for n in ROWS],
        "o": [{"k": str(n)} for n in ROWS],
        "e": pa.array(["a", "b"] * 20).dictionary_encode(),
    }
)

QUERIES = [
    "SELECT * EXCLUDE (t), t IS NULL AS t FROM @",
    "SELECT s, e, count(*), sum(x), max(t) IS NULL FROM @ WHERE n > 24 GROUP BY ALL",
]


def parquet(table=TABLE, **options):
    out = io.BytesIO()
    pq.write_table(table, out, **{"row_group_size": 20, **options})
    return out.getvalue()


def arrow(new_writer, compression=None, table=TABLE):
    out, options = io.BytesIO(), pa.ipc.IpcWriteOptions(compression=compression)
    with new_writer(out, table.schema, options=options) as writer:
        writer.write_table(table, max_chunksize=20)
    return out.getvalue()


DELTAS = {"n": "DELTA_BINARY_PACKED", "s": "DELTA_BYTE_ARRAY", "x": "BYTE_STREAM_SPLIT"}
DELTAS["o.k"] = "DELTA_LENGTH_BYTE_ARRAY"
ORIGINALS = {
    "parquet": [
        parquet(),
        parquet(
            compression="none", store_schema=False, use_deprecated_int96_timestamps=True
        ),
        parquet(compression="zstd", write_page_index=True, max_rows_per_page=5),
        parquet(
            compression="none",
            use_dictionary=False,
            column_encoding=DELTAS,
            data_page_version="2.0",
            store_schema=False,
        ),
    ],
    "arrow": [
        arrow(pa.ipc.new_file),
        arrow(pa.ipc.new_stream),
        arrow(pa.ipc.new_file, "zstd"),
        arrow(pa.ipc.new_stream, "lz4"),
    ],
}


def mutated(kind, seed):
    rng = random.Random(seed)
    content = bytearray(rng.choice(ORIGINALS[kind]))
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(len(content))
        match rng.randrange(12):
            case 0:
                del content[max(at, 1) : at + rng.choice([1, 8, len(content)])]
            case 1 | 2 | 3:
                large = b"\xff" * rng.choice([1, 3, 4, 7]) + rng.choice(
                    [b"\7", b"\x7f"]
                )
                content[at : at + len(large)] = large
            case 4 | 5:
                content[at] = rng.choice([0, 1, 0x7F, 0x80, 0xFC, 0xFF])
            case 6 | 7:
                content[at] = rng.randrange(256)
            case _:
                content[at] ^= 1 << rng.randrange(8)
    return content


def is_clear(message, name):
    """Damage that only changes a name, a type or a value cannot be told from a file that was written so."""
    is_fault = "panicked" in message or "Internal error" in message
    return not is_fault and (name in message or "damaged" not in message)


@pytest.mark.parametrize("kind", ORIGINALS)
def test_mutations_in_the_program(program, trials, kind):
    name, refused = f"t.{kind}", 0
    for seed in range(trials(25, 2000)):
        (program.folder / name).write_bytes(mutated(kind, seed))
        sql = ";".join(QUERIES).replace("@", f"'{name}'")
        status, _, err = program.run(sql, limits=MEMORY_CAP)
        assert status in (0, 1) and is_clear(err, name), (seed, status, err)
        refused += name in err
    assert refused > 5


@pytest.mark.parametrize("kind", ORIGINALS)
def test_mutations_in_the_server(program, trials, kind):
    log = program.folder / "log"
    log.touch()
    flags = ["--pg=0", "--http=0", f"--allow-dir={program.folder}"]
    with program.start("serve", *flags, limits=f"{MEMORY_CAP}; exec 2>log") as server:
        try:
            while not (ports := re.findall(r'"pg":"127.0.0.1:(\d+)"', log.read_text())):
                assert server.poll() is None, log.read_text()
                time.sleep(0.02)
            options = "-c statement_timeout=30000"
            with psycopg.connect(
                host="127.0.0.1", port=ports[0], autocommit=True, options=options
            ) as link:
                refused = 0
                for seed in range(10_000, 10_000 + trials(250, 2000)):
                    file = program.folder / f"{seed}.{kind}"
                    file.write_bytes(mutated(kind, seed))
                    for sql in QUERIES:
                        try:
                            link.execute(sql.replace("@", f"'{file}'"))
                        except psycopg.Error as error:
                            assert error.sqlstate not in (None, "57014"), (seed, error)
                            assert is_clear(str(error), file.name), (seed, error)
                            refused += file.name in str(error)
                assert refused > 100 and '"fault"' not in log.read_text()
        finally:
            server.kill()


def edited_footer(edit):
    def make(file):
        file.write_bytes(parquet())
        with footers.footer(file) as tree:
            edit(tree)

    return make


def replaced(content, old, new):
    assert old in content
    return lambda file: file.write_bytes(content.replace(old, new, 1))


def long_list(file):
    footer = b"\x15\x02\x19\x1c\x48\x01r\x00\x16\x00\x19\xfc\xff\xff\xff\xff\x07\x00"
    file.write_bytes(b"PAR1" + footer + len(footer).to_bytes(4, "little") + b"PAR1")


def deep_schema(tree):
    group = {3: [5, 1], 4: [8, b"g"], 5: [5, 1]}
    tree[2][1][1][1:1] = [group] * 100_000


def number(value):
    return value.to_bytes(8, "little")


ZEROS = pa.table({"n": [0] * 20})
STRINGS = pa.table({"s": ["x" * 20] * 19})
CENTS = pa.table({"d": pa.array([1], pa.decimal128(37, 35))})
HUGE = {
    "digits.arrow": replaced(
        arrow(pa.ipc.new_stream, table=CENTS), b"%\0\0\0#", b"\0\0\0\0#"
    ),
    "chunk.parquet": edited_footer(
        lambda tree: footers.chunks(tree)[0].update({7: [6, 1 << 56]})
    ),
    "children.parquet": edited_footer(
        lambda tree: tree[2][1][1][0].update({5: [5, 2**31 - 1]})
    ),
    "groups.parquet": long_list,
    "deep.parquet": edited_footer(deep_schema),
    "lengths.parquet": replaced(
        parquet(
            STRINGS,
            compression="none",
            use_dictionary=False,
            column_encoding="DELTA_LENGTH_BYTE_ARRAY",
            write_statistics=False,
        ),
        b"\x80\x01\x04\x13\x28\x00\x00\x00\x00\x00",
        b"\x80\x01\x04\xff\xff\xff\xff\xff\x07\x00",
    ),
    "checksum.parquet": replaced(
        parquet(
            STRINGS,
            compression="none",
            write_page_checksum=True,
            write_statistics=False,
        ),
        b"xxxx",
        b"xyxx",
    ),
    "body.arrow": replaced(
        arrow(pa.ipc.new_stream, table=ZEROS), number(160), number(1 << 56)
    ),
    "unpacked.arrow": replaced(
        arrow(pa.ipc.new_file, "zstd", ZEROS),
        number(160) + b"\x28\xb5",
        number(1 << 56) + b"\x28\xb5",
    ),
}


@pytest.mark.parametrize("name", HUGE)
def test_what_a_file_states_is_checked(program, name):
    HUGE[name](program.folder / name)
    external = (
        f"CREATE EXTERNAL TABLE e STORED AS {name.split('.')[1]} LOCATION '{name}'"
    )
    for sql in [f"FROM '{name}'", f"{external}; FROM e"]:
        assert f"{name}'" in program.error(sql, limits=MEMORY_CAP)
