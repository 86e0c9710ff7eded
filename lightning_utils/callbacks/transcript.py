"""A log file that progress bars do not flood."""

import os
import re
import threading
from pathlib import Path

_CONTROL = re.compile(r"(\r\n|[\r\n]|\x1b\[[0-9;?]*[A-Za-z])")


class _Record(str):
    """A line from `logging`. The cursor never enters it, so that no bar can overwrite it."""


class Transcript:
    """A file that follows the cursor as a terminal does, so that a bar which is redrawn takes one line.

    The last lines are kept as a small screen, and the end of the file is rewritten when they change.
    """

    SCREEN_LINES = 12

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = open(path, "ab", buffering=0)  # noqa: SIM115 (it stays open between hooks)
        self._lock, self._process = threading.RLock(), os.getpid()
        self._screen, self._row, self._column = [""], 0, 0
        self._shown = b""  # the screen as it stands at the end of the file
        self._end = self._file.tell()

    def write(self, text: str, *, is_record: bool = False) -> None:
        """Draw `text` at the cursor. A log record goes above it instead, where no bar can erase it."""
        if os.getpid() != self._process:  # a forked worker has a copy of the screen, which would be stale
            return
        with self._lock:
            if self._file.closed:
                return
            if is_record and text.endswith("\n"):
                lines = [_Record(_CONTROL.sub("", line)) for line in text[:-1].split("\n")]
                self._screen[self._row : self._row] = lines
                self._row += len(lines)
            else:
                for piece in filter(None, _CONTROL.split(text)):
                    self._draw(piece)
            scrolled = max(0, min(self._row, len(self._screen) - self.SCREEN_LINES))
            settled = "".join(f"{line.rstrip()}\n" for line in self._screen[:scrolled]).encode(errors="replace")
            del self._screen[:scrolled]
            self._row -= scrolled
            shown = "\n".join(line.rstrip() for line in self._screen).encode(errors="replace")
            self._replace_tail(settled + shown)
            self._shown = shown

    def _replace_tail(self, tail: bytes) -> None:
        same = len(os.path.commonprefix([self._shown, tail]))  # noqa: RUF071 (bytes, not paths)
        # If another writer has appended to the file since, truncating would cut its text.
        if same < len(self._shown) and os.fstat(self._file.fileno()).st_size == self._end:
            self._file.truncate(self._end - len(self._shown) + same)
        self._file.write(tail[same:])
        self._end = os.fstat(self._file.fileno()).st_size

    def _draw(self, piece: str) -> None:
        line = self._screen[self._row]
        if piece in ("\n", "\r\n"):
            self._row, self._column = self._row + 1, 0
            self._screen += [""] * (self._row + 1 - len(self._screen))
        elif piece == "\r":
            self._column = 0
        elif not piece.startswith("\x1b["):
            self._screen[self._row] = (
                line[: self._column].ljust(self._column) + piece + line[self._column + len(piece) :]
            )
            self._column += len(piece)
        elif piece.endswith("A"):
            for _ in range(min(self._row, int(piece[2:-1] if piece[2:-1].isdecimal() else 1))):
                self._move_up()
        elif piece.endswith("K"):
            self._screen[self._row] = "" if piece == "\x1b[2K" else line[: self._column]

    def _move_up(self) -> None:
        """Move the cursor to the nearest line above that is no log record, and that line below the records."""
        if rows := [row for row in range(self._row) if not isinstance(self._screen[row], _Record)]:
            self._row -= 1
            self._screen.insert(self._row, self._screen.pop(rows[-1]))

    def close(self, final_text: str = "") -> None:
        with self._lock:
            self._row, self._column = len(self._screen) - 1, 0
            self.write(("\n" if self._screen[-1].strip() else "") + final_text)
            self._file.close()
