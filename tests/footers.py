"""Edits the footer of a Parquet file, to stand in for writers that are not at hand.

A footer is a Thrift struct in the compact encoding. Here a struct is a dict from field number to `[kind, value]`.
"""

import io

BINARY, LIST, STRUCT = 8, 9, 12
_TRUE, _FALSE, _BYTE = 1, 2, 3


def _read_number(file):
    number, shift = 0, 0
    while (byte := file.read(1)[0]) > 127:
        number, shift = number | (byte & 127) << shift, shift + 7
    return number | byte << shift


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def _read(file, kind):
    if kind in (_TRUE, _FALSE):
        return b""
    if kind == _BYTE:
        return file.read(1)
    if kind == BINARY:
        return file.read(_read_number(file))
    if kind == LIST:
        size, item = divmod(file.read(1)[0], 16)
        return item, [_read(file, item) for _ in range(_read_number(file) if size == 15 else size)]
    if kind == STRUCT:
        fields, number = {}, 0
        while head := file.read(1)[0]:
            number = number + head // 16 if head // 16 else _read_number(file) // 2
            fields[number] = [head % 16, _read(file, head % 16)]
        return fields
    return _read_number(file)


def _written(kind, value):
    if kind in (_TRUE, _FALSE, _BYTE):
        return value
    if kind == BINARY:
        return varint(len(value)) + value
    if kind == LIST:
        item, items = value
        return bytes([0xF0 | item]) + varint(len(items)) + b"".join(_written(item, each) for each in items)
    if kind == STRUCT:
        fields = (bytes([each[0]]) + varint(2 * number) + _written(*each) for number, each in sorted(value.items()))
        return b"".join(fields) + b"\0"
    return varint(value)


def edit_footer(path, edit):
    """`edit` changes the struct `FileMetaData` in place."""
    data = path.read_bytes()
    start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    edit(footer := _read(io.BytesIO(data[start:]), STRUCT))
    encoded = _written(STRUCT, footer)
    path.write_bytes(data[:start] + encoded + len(encoded).to_bytes(4, "little") + b"PAR1")


def page_headers(path, chunk):
    """Yield the offset of each page's body in one of pyarrow's column chunks, with its struct `PageHeader`."""
    start = chunk.dictionary_page_offset or chunk.data_page_offset
    with open(path, "rb") as file:
        file.seek(start)
        while file.tell() < start + chunk.total_compressed_size:
            header = _read(file, STRUCT)
            yield file.tell(), header
            file.seek(header[3][1] // 2, io.SEEK_CUR)
