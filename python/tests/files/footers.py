"""Edits a Parquet file's footer, as a tree of Thrift's numbered fields."""

import contextlib
import io

TRUE, FALSE, I32, I64, BYTES, LIST, STRUCT = 1, 2, 5, 6, 8, 9, 12


def read_varint(source):
    byte = source.read(1)[0]
    return byte if byte < 128 else byte - 128 | read_varint(source) << 7


def varint(value):
    return (
        bytes([value])
        if value < 128
        else bytes([value & 127 | 128]) + varint(value >> 7)
    )


def read(source, kind):
    """A struct has `[kind, value]` under each number, and a list is `(kind, items)`."""
    if kind in (TRUE, FALSE):
        return None
    if kind == 3:
        return source.read(1)
    if kind == BYTES:
        return source.read(read_varint(source))
    if kind == LIST:
        count, item = divmod(source.read(1)[0], 16)
        count = read_varint(source) if count == 15 else count
        return item, [read(source, item) for _ in range(count)]
    if kind == STRUCT:
        fields, number = {}, 0
        while head := source.read(1)[0]:
            number = number + (head >> 4) if head >> 4 else read(source, I32)
            fields[number] = [head & 15, read(source, head & 15)]
        return fields
    zigzag = read_varint(source)
    return zigzag >> 1 ^ -(zigzag & 1)


def write(kind, value):
    if kind in (TRUE, FALSE, 3):
        return value or b""
    if kind == BYTES:
        return varint(len(value)) + value
    if kind == LIST:
        item, items = value
        head = bytes([0xF0 | item]) + varint(len(items)) if items else bytes([item])
        return head + b"".join(write(item, each) for each in items)
    if kind == STRUCT:
        fields = sorted(value.items())
        parts = (bytes([f[0]]) + write(I32, n) + write(*f) for n, f in fields)
        return b"".join(parts) + b"\0"
    return varint(value << 1 ^ value >> 63)


@contextlib.contextmanager
def footer(path):
    content = path.read_bytes()
    start = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    tree = read(io.BytesIO(content[start:]), STRUCT)
    yield tree
    new = write(STRUCT, tree)
    path.write_bytes(content[:start] + new + len(new).to_bytes(4, "little") + b"PAR1")


def groups(tree):
    return tree[4][1][1]


def chunks(tree):
    """The metadata of the first column in each row group."""
    return [group[1][1][1][0][3][1] for group in groups(tree)]


def statistics(tree):
    return [chunk[12][1] for chunk in chunks(tree)]
