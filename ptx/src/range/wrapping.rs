//! Lets a thread compute known polynomials in 64-bit registers, which wrap without a trace.
//!
//! Sums and products may wrap on the way, as long as their result fits. So it is enough to keep
//! small those atoms that could make a result too large.

use rustc_hash::{FxHashMap, FxHashSet};

use super::atoms::{Atoms, Definition};
use super::interval::Interval;
use super::poly::{Atom, Monomial, Poly};
use super::program::Function;

/// Results get this many bits, so that the difference of two fits as well.
const RESULT_BITS: u32 = 63;
/// The widths that an atom is cut to, in turn: that of any address, that of an index, and less.
const WIDTHS: [u32; 4] = [57, 32, 28, 21];
/// A thread divides numbers of this many bits, since 32-bit division is far quicker.
const DIVISION_BITS: u32 = 33;
const MAX_DEPTH: u32 = 16;

/// Collects the conditions under which polynomials are computed exactly.
pub struct Wrapping<'a> {
    atoms: &'a Atoms,
    narrowed: FxHashMap<Atom, Interval>,
    seen: FxHashSet<Atom>,
    /// Not negative, even as wrapped, only if all that was asked for is exact.
    pub conditions: Vec<Poly>,
}

impl<'a> Wrapping<'a> {
    pub fn new(atoms: &'a Atoms) -> Self {
        Self {
            atoms,
            narrowed: FxHashMap::default(),
            seen: FxHashSet::default(),
            conditions: Vec::new(),
        }
    }

    /// Makes the low 64 bits of `poly` right.
    pub fn congruent(&mut self, poly: &Poly) -> Option<()> {
        self.congruent_within(poly, 0)
    }

    /// Makes all of `poly` right.
    pub fn exact(&mut self, poly: &Poly) -> Option<()> {
        self.exact_within(poly, 0).map(drop)
    }

    fn congruent_within(&mut self, poly: &Poly, depth: u32) -> Option<()> {
        if poly.is_lost() || depth > MAX_DEPTH {
            return None;
        }
        for atom in poly.atoms() {
            let Definition::Apply(function, arguments) = &self.atoms[atom].definition else {
                continue;
            };
            if self.seen.contains(&atom) {
                continue;
            }
            let mut ranges = arguments
                .each_ref()
                .map(|argument| self.atoms.range(argument));
            let shifts = arguments[1]
                .as_constant()
                .is_some_and(|by| by > 0 && by.count_ones() == 1);
            for (argument, range) in arguments.iter().zip(&mut ranges) {
                match function {
                    Function::And if arguments[1].as_constant()? >= 0 => {
                        self.congruent_within(argument, depth + 1)?
                    }
                    _ => *range = self.exact_within(argument, depth + 1)?,
                }
                if *function == Function::Div
                    && !shifts
                    && !range.within(Interval::signed(DIVISION_BITS))
                {
                    *range = self.confine(argument, DIVISION_BITS);
                }
            }
            self.narrowed.insert(atom, function.range(ranges));
            self.seen.insert(atom);
        }
        Some(())
    }

    fn exact_within(&mut self, poly: &Poly, depth: u32) -> Option<Interval> {
        self.congruent_within(poly, depth)?;
        loop {
            let terms = || poly.terms().iter().map(|term| (term.0, self.term(*term)));
            let range = terms().fold(Interval::point(0), |sum, term| sum.plus(term.1));
            if range.within(Interval::signed(RESULT_BITS)) {
                return Some(range);
            }
            let (widest, _) = terms()
                .filter(|term| term.0 != Monomial::ONE)
                .max_by_key(|term| term.1.magnitude())?;
            let atom = widest
                .atoms()
                .max_by_key(|&atom| self.range(atom).magnitude())?;
            let widths = &WIDTHS[usize::from(widest.atoms().count() > 1)..];
            let bits = widths
                .iter()
                .find(|&&bits| !self.range(atom).within(Interval::signed(bits)))?;
            let range = self.confine(&atom.into(), *bits);
            self.narrowed.insert(atom, range);
        }
    }

    fn confine(&mut self, poly: &Poly, bits: u32) -> Interval {
        let limit = 1 << (bits - 1);
        self.conditions.extend([poly + limit, -poly + (limit - 1)]);
        Interval::signed(bits)
    }

    fn range(&self, atom: Atom) -> Interval {
        self.narrowed
            .get(&atom)
            .copied()
            .unwrap_or(self.atoms[atom].range)
    }

    fn term(&self, (monomial, factor): (Monomial, i64)) -> Interval {
        monomial
            .atoms()
            .fold(Interval::point(factor), |product, atom| {
                product.times(self.range(atom))
            })
    }
}
