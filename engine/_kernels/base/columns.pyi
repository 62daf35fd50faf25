from engine._arrow.types import Array

class Column:
    def __init__(self, array: Array) -> None: ...
