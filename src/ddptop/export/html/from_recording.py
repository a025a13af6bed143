"""The page of a recording, of traces or of dumps."""

from collections.abc import Sequence

from ...feed.archive import Archive
from ...feed.cursor import Cursor
from ...findings.diagnose import diagnose
from ...job.snapshot import Snapshot
from ...job.time_series import TimeSeries, moments
from .page import page

# A run is folded afresh, for a reading each second, if it is no longer than either of these.
_FOLDED_S = 120
_FOLDED_RANK_S = 4000
_SUMMARY_US = 30_000_000


def page_of_archive(archive: Archive, final: Snapshot, notices: Sequence[str] = ()) -> str:
    return page(diagnose(final), course_of(archive, final), [*notices, *archive.notices])


def course_of(archive: Archive, final: Snapshot) -> TimeSeries:
    time_series, length_s = TimeSeries(), (final.at_us - final.first_us) / 1e6
    short = length_s <= max(_FOLDED_S, _FOLDED_RANK_S / max(2, len(final.ranks)))
    # Detail in a part of a thinned run alone would look like a change in the job.
    if final.job.can.see_kernels or (short and not archive.whole_from_us()):
        cursor, due_us = Cursor(archive), 0
        while cursor.step() and cursor.at_us < final.at_us:
            if final.job.can.see_kernels or cursor.at_us >= due_us:  # a trace has a tick for each step
                time_series.note(cursor.model.snapshot())
                due_us = cursor.at_us + time_series.pause_us
    else:
        count = min(moments(len(final.ranks)), int(length_s * 1e6 / _SUMMARY_US))
        for at in range(1, count):
            at_us = final.first_us + (final.at_us - final.first_us) * at // count
            if (outline := archive.outline_before(at_us)) is not None:
                time_series.note_outline(outline, final)
            else:
                time_series.note(archive.feed_before(at_us, with_incidents=False).model.snapshot())
    return time_series
