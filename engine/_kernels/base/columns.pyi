import pyarrow as pa

class Column:
    def __init__(self, array: pa.Array) -> None: ...
