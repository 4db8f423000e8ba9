//! Turns the objects of a pool into the strokes that describe them in its [shadow](super::shadow).

use std::ops::Range;

use super::shadow::{GRANULE_BYTES, MORE, OPEN, RELEASED, Stroke, VACANT};

/// What a pointer into a pooled object may reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// The object.
    Object,
    /// The whole pool.
    Pool,
    /// Nothing, since the object has been released.
    Nothing,
}

/// The addresses that the shadow of one pool describes, and where that shadow starts.
#[derive(Clone, Copy, Debug)]
pub struct Canvas {
    /// The pool's first byte.
    pub base: u64,
    /// The offset of its first granule's byte.
    pub offset: u64,
}

impl Canvas {
    /// Appends strokes that do not overlap and that cover the granules of `range`.
    ///
    /// `objects` are all those in these granules, in order. Of a live one that starts on a
    /// granule's edge, they hold all, or only the last granule.
    pub fn draw(
        self,
        range: Range<u64>,
        objects: impl IntoIterator<Item = (Range<u64>, Reach)>,
        strokes: &mut Vec<Stroke>,
    ) {
        let (mut next, end) = (
            range.start / GRANULE_BYTES,
            range.end.div_ceil(GRANULE_BYTES),
        );
        let begun = strokes.len();
        for (object, reach) in objects {
            let (mut first, mut past) = (
                object.start / GRANULE_BYTES,
                object.end.div_ceil(GRANULE_BYTES),
            );
            let in_last = object.end - (past - 1) * GRANULE_BYTES;
            let (fill, mut tail) = match reach {
                Reach::Object if object.start % GRANULE_BYTES == 0 => (MORE.into(), in_last),
                Reach::Object | Reach::Pool => {
                    if let Some(sharer) = strokes[begun..].last_mut().filter(|_| first < next) {
                        sharer.tail = OPEN.into();
                    }
                    (OPEN.into(), OPEN.into())
                }
                Reach::Nothing => {
                    first = object.start.div_ceil(GRANULE_BYTES);
                    let released = |bytes| u64::from(RELEASED) + bytes / 2;
                    (released(GRANULE_BYTES), released(in_last))
                }
            };
            first = first.max(next);
            if past > end {
                (past, tail) = (end, fill);
            }
            if first < past {
                strokes.extend(self.stroke(next..first, VACANT.into(), VACANT.into()));
                strokes.extend(self.stroke(first..past, fill, tail));
                next = past;
            }
        }
        strokes.extend(self.stroke(next..end, VACANT.into(), VACANT.into()));
    }

    fn stroke(self, granules: Range<u64>, fill: u64, tail: u64) -> Option<Stroke> {
        let offset = |granule| u32::try_from(self.offset + granule - self.base / GRANULE_BYTES);
        Some(Stroke {
            start: offset(granules.start).ok()?,
            last: offset(granules.max()?).ok()?,
            fill: fill.try_into().ok()?,
            tail: tail.try_into().ok()?,
        })
    }
}
