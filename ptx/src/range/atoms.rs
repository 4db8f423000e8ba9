//! What each atom stands for, and what is plain about a polynomial of them.
//!
//! An atom is *known* if the test has its value: the host at a launch, or a thread before a loop.
//! All others *vary*, and are described by facts or by cases.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::facts::Fact;
use super::interval::Interval;
use super::poly::{Atom, Monomial, Poly};
use super::program::{Function, LaunchValue};
use crate::ir::{InstId, RegId};

/// What a thread can read before a loop, as a signed number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Input {
    /// What a register holds when the loop is entered.
    Register(RegId),
    /// The result of an instruction that reads no register and always gives the same, and the register that it writes.
    Repeat(InstId, RegId),
}

/// How an atom gets its value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Definition {
    /// The host reads it.
    Launch(LaunchValue),
    /// A thread reads it.
    Input(Input),
    /// A function of other atoms. Unused arguments are zero.
    Apply(Function, [Poly; 3]),
    /// Anything that agrees with the atom's facts and cases.
    Free,
    /// Like [`Self::Free`], but the trips that a loop has completed.
    Counter,
    /// Like [`Self::Free`], but loaded, or computed in a way that is not followed.
    Data,
}

/// One of the values that an atom may have, and what holds if it does.
#[derive(Clone, Debug)]
pub struct Case {
    pub value: Poly,
    pub facts: Vec<Fact>,
}

/// Values on some made-up launches. They guide guesses, and prove nothing.
pub type Samples = [i64; 6];
/// The launch on which everything is small.
pub const SMALL: usize = 0;
/// The launch with large arguments, and a grid that just covers one of them.
pub const LARGE: usize = 1;

/// All about one atom.
#[derive(Clone, Debug)]
pub struct Info {
    pub definition: Definition,
    pub known: bool,
    pub range: Interval,
    samples: Samples,
    weight: u32,
    /// Polynomials that are not negative wherever the atom is defined.
    pub facts: Vec<Poly>,
    /// Empty, or all that the atom can be.
    pub cases: Rc<[Case]>,
}

/// How deep [`Atoms::is_natural`] looks into minima, and [`Atoms::range`] into quotients.
const LOOK_DEPTH: u32 = 3;

/// The atoms of one analysis.
#[derive(Default)]
pub struct Atoms {
    infos: Vec<Info>,
    by_definition: FxHashMap<Definition, Atom>,
}

impl std::ops::Index<Atom> for Atoms {
    type Output = Info;

    fn index(&self, atom: Atom) -> &Info {
        &self.infos[usize::from(atom.0) - 1]
    }
}

impl Atoms {
    fn add(
        &mut self,
        definition: Definition,
        known: bool,
        range: Interval,
        samples: Samples,
    ) -> Poly {
        let Ok(atom) = u16::try_from(self.infos.len() + 1).map(Atom) else {
            return Poly::LOST;
        };
        if !matches!(
            definition,
            Definition::Free | Definition::Counter | Definition::Data
        ) {
            self.by_definition.insert(definition.clone(), atom);
        }
        let weight = match &definition {
            Definition::Apply(_, arguments) => arguments
                .iter()
                .map(|a| self.weight(a))
                .fold(1, u32::saturating_add),
            _ => 1,
        };
        let (facts, cases) = Default::default();
        self.infos.push(Info {
            definition,
            known,
            range,
            samples,
            weight,
            facts,
            cases,
        });
        atom.into()
    }

    fn info_mut(&mut self, atom: &Poly) -> Option<&mut Info> {
        self.infos.get_mut(usize::from(atom.as_atom()?.0) - 1)
    }

    /// A value that the test reads.
    pub fn input(&mut self, definition: Definition, range: Interval, samples: Samples) -> Poly {
        let clamp = |sample: i64| i128::from(sample).max(range.low).min(range.high).try_into();
        match self.by_definition.get(&definition) {
            Some(&atom) => atom.into(),
            None => self.add(
                definition,
                true,
                range,
                samples.map(|s| clamp(s).unwrap_or(s)),
            ),
        }
    }

    /// A new varying value in `range`, of which facts will say more.
    pub fn free(&mut self, range: Interval) -> Poly {
        self.add(Definition::Free, false, range, Samples::default())
    }

    /// A new count of trips, up to `most`.
    pub fn counter(&mut self, most: i128) -> Poly {
        let atom = self.add(
            Definition::Counter,
            false,
            Interval::new(0, most.max(0)),
            Samples::default(),
        );
        self.constrain(&atom, atom.clone());
        atom
    }

    /// A new varying value, of which nothing is known but `range`.
    pub fn data(&mut self, range: Interval) -> Poly {
        let atom = self.add(Definition::Data, false, range, Samples::default());
        let small = |bound: i128| {
            i64::try_from(bound)
                .ok()
                .filter(|b| b.unsigned_abs() <= 1 << 32)
        };
        let above = small(range.low).map(|low| &atom - low);
        let below = small(range.high).map(|high| -&atom + high);
        if let Some(info) = self.info_mut(&atom) {
            info.facts.extend(above.into_iter().chain(below));
        }
        atom
    }

    /// A new varying value from zero to `high`.
    pub fn up_to(&mut self, high: &Poly) -> Poly {
        let atom = self.free(Interval::new(0, self.range(high).high.max(0)));
        self.constrain(&atom, atom.clone());
        self.constrain(&atom, high - &atom);
        atom
    }

    /// A new value from zero to the least of `highs`, of which more could be said.
    pub fn data_below(&mut self, highs: &[Poly]) -> Poly {
        let most = highs
            .iter()
            .map(|high| self.range(high).high)
            .min()
            .unwrap_or(0);
        let atom = self.add(
            Definition::Data,
            false,
            Interval::new(0, most.max(0)),
            Samples::default(),
        );
        self.constrain(&atom, atom.clone());
        highs
            .iter()
            .for_each(|high| self.constrain(&atom, high - &atom));
        atom
    }

    /// Records that `fact` is not negative wherever `atom` is defined.
    pub fn constrain(&mut self, atom: &Poly, fact: Poly) {
        if let Some(info) = self.info_mut(atom) {
            info.facts.push(fact);
        }
    }

    /// A new varying value that is one of `cases`.
    pub fn one_of(&mut self, cases: Vec<Case>) -> Poly {
        let range = cases
            .iter()
            .map(|case| self.range(&case.value))
            .reduce(Interval::hull);
        let atom = self.free(range.unwrap_or(Interval::ANY));
        if let Some(info) = self.info_mut(&atom) {
            info.cases = cases.into();
        }
        atom
    }

    pub fn is_known(&self, poly: &Poly) -> bool {
        !poly.is_lost() && poly.atoms().all(|atom| self[atom].known)
    }

    /// The varying terms, and the known ones.
    pub fn split(&self, poly: &Poly) -> (Poly, Poly) {
        poly.partition(|monomial, _| monomial.atoms().any(|atom| !self[atom].known))
    }

    /// The varying atoms, each once.
    pub fn varying(&self, poly: &Poly) -> Vec<Atom> {
        let mut atoms: Vec<_> = poly.atoms().filter(|&atom| !self[atom].known).collect();
        atoms.sort_unstable();
        atoms.dedup();
        atoms
    }

    /// Whether no term multiplies two varying atoms.
    pub fn is_linear(&self, poly: &Poly) -> bool {
        let degree = |monomial: Monomial| monomial.atoms().filter(|&a| !self[a].known).count();
        !poly.is_lost() && poly.terms().iter().all(|term| degree(term.0) <= 1)
    }

    /// A range that holds for every launch.
    pub fn range(&self, poly: &Poly) -> Interval {
        self.range_within(poly, LOOK_DEPTH)
    }

    fn range_within(&self, poly: &Poly, depth: u32) -> Interval {
        if poly.is_lost() {
            return Interval::ANY;
        }
        let term = |&(monomial, factor): &(Monomial, i64)| {
            monomial
                .atoms()
                .fold(Interval::point(factor), |product, a| {
                    product.times(self[a].range)
                })
        };
        let plain = poly
            .terms()
            .iter()
            .map(term)
            .fold(Interval::point(0), Interval::plus);
        // A remainder is far smaller than the dividend and the product whose difference it is.
        let folded = poly
            .terms()
            .iter()
            .filter(|_| depth > 0)
            .find_map(|&(monomial, factor)| {
                let atom = monomial
                    .atoms()
                    .next()
                    .filter(|&atom| monomial.without(atom) == Some(Monomial::ONE))?;
                let Definition::Apply(Function::Div, [dividend, divisor, _]) =
                    &self[atom].definition
                else {
                    return None;
                };
                let divisor = divisor
                    .as_constant()
                    .filter(|&divisor| divisor > 0 && factor % divisor == 0)?;
                let lead = dividend.terms().first()?.0;
                poly.terms().iter().find(|term| term.0 == lead)?;
                let rest = poly - Poly::term(monomial, factor) + dividend * (factor / divisor);
                let remainder =
                    Interval::new(0, divisor - 1).times(Interval::point(-factor / divisor));
                Some(self.range_within(&rest, depth - 1).plus(remainder))
            });
        folded.map_or(plain, |folded| {
            Interval::new(plain.low.max(folded.low), plain.high.min(folded.high))
        })
    }

    /// About how many steps the test takes to compute `poly`.
    pub fn weight(&self, poly: &Poly) -> u32 {
        poly.atoms()
            .map(|atom| self[atom].weight)
            .fold(0, u32::saturating_add)
    }

    pub fn samples(&self, poly: &Poly) -> Samples {
        std::array::from_fn(|sample| {
            let term = |&(monomial, factor): &(Monomial, i64)| {
                monomial
                    .atoms()
                    .map(|a| self[a].samples[sample])
                    .fold(factor, i64::saturating_mul)
            };
            poly.terms().iter().map(term).fold(0, i64::saturating_add)
        })
    }

    /// Whether `poly` is plainly never negative.
    pub fn is_natural(&self, poly: &Poly) -> bool {
        self.is_natural_within(poly, LOOK_DEPTH)
    }

    fn is_natural_within(&self, poly: &Poly, depth: u32) -> bool {
        if self.range(poly).low >= 0 {
            return true;
        }
        let minimum = poly.atoms().find_map(|atom| match &self[atom].definition {
            Definition::Apply(Function::Min, [a, b, _]) if depth > 0 => Some((atom, [a, b])),
            _ => None,
        });
        minimum.is_some_and(|(atom, arguments)| {
            let (factor, rest) = poly.around(atom);
            let natural = |a: &Poly| self.is_natural_within(&(&factor * a + &rest), depth - 1);
            if self.range(&factor).high <= 0 {
                arguments.into_iter().any(natural)
            } else {
                arguments.into_iter().all(natural)
            }
        })
    }

    /// `function` of `arguments`, without simplifying. Only minima and quotients may vary.
    pub fn apply(&mut self, function: Function, arguments: [Poly; 3]) -> Poly {
        if arguments.iter().any(Poly::is_lost) {
            return Poly::LOST;
        }
        if let [Some(a), Some(b), Some(c)] = arguments.each_ref().map(Poly::as_constant) {
            return function.evaluate(a, b, c).map_or(Poly::LOST, Poly::from);
        }
        let definition = Definition::Apply(function, arguments.clone());
        if let Some(&atom) = self.by_definition.get(&definition) {
            return atom.into();
        }
        let known = arguments.iter().all(|argument| self.is_known(argument));
        let range = function.range(arguments.each_ref().map(|argument| self.range(argument)));
        let [a, b, c] = arguments.each_ref().map(|argument| self.samples(argument));
        let samples = std::array::from_fn(|s| function.evaluate(a[s], b[s], c[s]).unwrap_or(0));
        let atom = self.add(definition, known, range, samples);
        let [a, b, _] = &arguments;
        if let Some(info) = self.info_mut(&atom).filter(|_| !known) {
            let case = |value: &Poly, fact: Poly| Case {
                value: value.clone(),
                facts: vec![fact.into()],
            };
            match function {
                Function::Min => {
                    info.cases = [case(a, b - a), case(b, a - b - 1)].into();
                    info.facts = vec![a - &atom, b - &atom];
                }
                Function::Div => info.facts = vec![a - b * &atom, b * &atom + b - a - 1],
                _ => {}
            }
        }
        atom
    }
}
