"""Editor plugins rely on llama-server's two limits on the lines of a completion."""

import re


class LineLimits:
    """These limits end a text at a line indented too little, or at a line's end once time is up."""

    def __init__(self, min_indent: int = 0, max_decode_ms: float = 0) -> None:
        """Set llama-server's `n_indent` and `t_max_predict_ms` for one reply. 0 is no limit.

        The reply ends at a line with fewer than `min_indent` leading spaces or tabs, or at the
        first newline after `max_decode_ms` of decoding.
        """
        # This matches a newline that is followed by too little indentation, and then by text.
        self._outdented = (
            re.compile(rf"\n[ \t]{{0,{min_indent - 1}}}(?=[^ \t])") if min_indent else None
        )
        self._max_decode_ms = max_decode_ms
        self._line_start = ""  # the last newline and its indentation, while nothing follows them
        self.is_reached = False

    def admit(self, text: str, decode_ms: float) -> str:
        """Return as much of the reply's next text as the limits allow, and update `is_reached`.

        `decode_ms` is the time since the reply's first token.
        """
        seen = self._line_start + text
        if self._outdented and (found := self._outdented.search(seen)):
            self.is_reached = True
            return seen[len(self._line_start) : found.end()]
        self.is_reached = "\n" in text and 0 < self._max_decode_ms < decode_ms
        open_line = re.search(r"\n[ \t]*\Z", seen)
        self._line_start = open_line[0] if open_line else ""
        return text
