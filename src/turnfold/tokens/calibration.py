"""What a model's replies teach: how it counts, and how much it reads.

Reported usage is evidence, and can mislead in both directions. A server that adds search results
reports far more than was sent, so a surprise is believed only when the next report repeats it.

A server such as Ollama drops part of a long prompt and answers as usual. The only sign is a report
that is short of what was sent, and that has stopped growing with it. A cache that leaves its tokens
out of the report looks much the same, so one short report is seldom taken as proof.
"""

from msgspec import Struct

from turnfold.tokens.correction import FAR_BELOW, Correction

LEAST_CUT = 900
"""Smaller reports are never taken for a cut: the smallest windows have 2,048 tokens."""
_ABOUT_HALF = 0.45
_AGREES = 0.15
_PREAMBLE = 600
_CLEAR_GROWTH = 100


class Report(Struct, frozen=True, array_like=True):
    """A prompt's size by our count, and by the provider's."""

    counted: int = 0
    reported: int = 0

    def stalls_at(self, later: "Report") -> bool:
        """Whether the prompt has grown since, and the provider's count has hardly followed."""
        growth = later.counted - self.counted
        return growth > 0 and later.reported - self.reported < growth / 3


class Learned(Struct):
    """What is known of one model."""

    correction: Correction | None = None
    counter: int = 0
    """The fingerprint of the counter whose counts it corrects."""
    least: int = 0
    """The room that a correction must leave to be used, while it is in doubt."""
    surprised: bool = False
    ceiling: int = 0
    """The budget that a refusal taught."""
    window: int = 0
    """The most that the server was seen to read, once it has cut a prompt in silence."""
    last: Report = Report()
    most: int = 0
    whole: int = 0
    """How many reports in a row have matched their prompts."""
    suspect: Report | None = None

    def count(self, report: Report, counter: int, least: int, margin: float) -> None:
        """Learns from a report. One without `least` is from a refusal, and so is beyond doubt."""
        if not (found := Correction.from_usage(report.counted, report.reported)):
            return
        known = self.correction if self.correction and self.counter == counter else None
        expected = (known or Correction(margin)).apply(report.counted)
        if least and report.reported > 2 * expected + _PREAMBLE and not self.surprised:
            self.surprised = True
            return
        agrees = abs(expected - report.reported) <= report.reported * _AGREES
        is_settled = agrees and expected <= 2 * report.counted
        self.correction, self.counter, self.surprised = found, counter, False
        self.least = 0 if is_settled else least

    def may_be_cut(self, report: Report) -> bool:
        is_low = report.reported < report.counted * FAR_BELOW or self.last.stalls_at(report)
        return is_low or bool(self.suspect and report.reported < report.counted)

    def watch(self, report: Report, certain: int) -> None:
        """Looks for a silent cut. `certain` is as in the event `Measured`."""
        short = Report(certain, report.reported)
        if report.counted < self.last.counted:  # a fold has come between
            self.suspect = None
        if LEAST_CUT <= report.reported < certain * 0.97:
            if self._is_cut(report, short):
                # After a cut under the window that we knew, the larger reports are out of date.
                is_current = not self.window and report.reported >= self.most * _ABOUT_HALF
                seen = max(report.reported, self.suspect.reported if self.suspect else 0)
                self.window = max(seen, self.most) if is_current else seen
                self.correction = self.suspect = None
            elif self.suspect is None:
                self.suspect = short
            self.whole = 0
        else:
            self.suspect = None
            is_whole = report.reported >= report.counted * FAR_BELOW
            self.whole = self.whole + 1 if is_whole else 0
        self.last, self.most = report, max(self.most, report.reported)

    def _is_cut(self, report: Report, short: Report) -> bool:
        last, suspect = self.last, self.suspect
        if (
            suspect
            and short.counted - suspect.counted >= _CLEAR_GROWTH
            and suspect.stalls_at(short)
        ):
            return True
        if last.counted and not last.stalls_at(report):
            return False
        # Cutting in mid-message leaves a window's worth, or half, and most are a power of two.
        is_round = any((report.reported + slack).bit_count() == 1 for slack in range(-4, 5))
        was_whole = self.whole > 1 and last.reported >= 2 * LEAST_CUT
        return is_round or (was_whole and report.reported >= last.reported * _ABOUT_HALF)
