//! Random choices that can be replayed and simplified.

use std::ops::Range;

/// A source of choices. Generators put the simplest alternative first, so smaller is simpler.
#[derive(Clone, Debug, Default)]
pub struct Tape {
    choices: Vec<u64>,
    next: usize,
    /// The generator's state. A replayed tape has none, and goes on with zeroes.
    state: Option<u64>,
    /// Runs of choices that made one thing, and so may go together.
    spans: Vec<Range<usize>>,
}

impl Tape {
    /// A tape that makes its choices up.
    pub fn seeded(seed: u64) -> Self {
        Self {
            state: Some(seed),
            ..Self::default()
        }
    }

    /// A number below `bound`.
    pub fn below(&mut self, bound: u32) -> u32 {
        if self.next == self.choices.len() {
            self.choices.push(self.state.as_mut().map_or(0, split_mix));
        }
        let choice = &mut self.choices[self.next];
        *choice %= u64::from(bound);
        self.next += 1;
        u32::try_from(*choice).unwrap_or(0)
    }

    /// True once in `times`.
    pub fn one_in(&mut self, times: u32) -> bool {
        self.below(times) == times - 1
    }

    /// One of `items`.
    pub fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.below(u32::try_from(items.len()).unwrap_or(1)) as usize]
    }

    pub(super) fn position(&self) -> usize {
        self.next
    }

    pub(super) fn end_span(&mut self, start: usize) {
        self.spans.push(start..self.next);
    }
}

/// SplitMix64, written out so that a seed means the same case with every version of every crate.
fn split_mix(state: &mut u64) -> u64 {
    *state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let mixed = (*state ^ *state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ mixed >> 31
}

/// Simplifies `tape`, on which `fails` has failed, for as long as it goes on failing, and gives
/// the last failure. `attempts` bounds the work.
pub fn shrink<E>(
    mut tape: Tape,
    mut failure: E,
    mut attempts: u32,
    fails: impl Fn(&mut Tape) -> Option<E>,
) -> E {
    let mut step = 0;
    let mut progress = false;
    while attempts > 0 {
        // Outer spans end last, so going backwards tries the largest cuts first.
        let mut choices = tape.choices[..tape.next].to_vec();
        match tape.spans.iter().rev().nth(step / 2) {
            Some(span) if step % 2 == 0 => drop(choices.drain(span.clone())),
            Some(span) => drop(choices.splice(span.clone(), [0])),
            None => match choices.get_mut(step - 2 * tape.spans.len()) {
                Some(choice) => *choice = 0,
                None if std::mem::take(&mut progress) => {
                    step = 0;
                    continue;
                }
                None => break,
            },
        }
        let size = |choices: &[u64]| {
            (
                choices.iter().filter(|&&choice| choice != 0).count(),
                choices.len(),
            )
        };
        let old = size(&tape.choices[..tape.next]);
        let mut simpler = Tape {
            choices,
            ..Tape::default()
        };
        if size(&simpler.choices) < old {
            attempts -= 1;
            if let Some(found) =
                fails(&mut simpler).filter(|_| size(&simpler.choices[..simpler.next]) < old)
            {
                (tape, failure, progress) = (simpler, found, true);
                continue;
            }
        }
        step += 1;
    }
    failure
}
