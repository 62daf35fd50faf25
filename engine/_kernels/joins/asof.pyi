from engine._kernels.joins.matchers import Matcher

class AsofMatcher(Matcher):
    def __init__(
        self,
        key_width: int,
        shows_unmatched: tuple[bool, bool],
        steps: tuple[int, int],
        looks_back: bool,
        looks_forward: bool,
        is_strict: bool,
        within: int,
    ) -> None: ...
    @property
    def state_bytes(self) -> int: ...
