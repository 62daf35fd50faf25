from typing import Any, TypeAlias

import pyarrow as pa

_Binary: TypeAlias = tuple[pa.Buffer, pa.Buffer, pa.Buffer]

class MessageCollector:
    count: int
    nbytes: int
    def __init__(self, with_keys: bool, prefix_header: str | None) -> None: ...
    def add(self, messages: list[Any]) -> list[Any]: ...
    def take(self) -> dict[int, tuple[pa.Buffer, pa.Buffer, _Binary | None, _Binary]]: ...
