//! Maximises a linear objective by Fourier-Motzkin elimination, with known polynomials as numbers.
//!
//! The result is an upper bound in every case. It is the exact maximum over the integers if each
//! atom in turn has unit coefficients, so the order of elimination seeks those.

use std::cmp::{Ordering, Reverse};

use super::atoms::{Atoms, Definition, LARGE};
use super::facts::Needs;
use super::poly::{Atom, Poly};
use super::solver::{Solver, connected};

/// Rows beyond this number, and derived ones of more terms, are dropped. That only loosens the bound.
const MAX_ROWS: usize = 32;
const MAX_TERMS: usize = 12;

/// Programs stay in bounds for simple reasons. So a minimum that is more than light is kept only if
/// each side wins on some made-up launch, and one that is more than heavy never is.
const LIGHT: u32 = 12;
const HEAVY: u32 = 64;

/// An upper bound.
#[derive(Clone, Debug)]
pub enum Limit {
    /// The facts contradict each other.
    Never,
    At(Poly),
    Unbounded,
}

impl Limit {
    pub fn plus(self, other: Self) -> Self {
        match (self, other) {
            (Self::Never, _) | (_, Self::Never) => Self::Never,
            (Self::At(a), Self::At(b)) => Self::At(a + b),
            _ => Self::Unbounded,
        }
    }

    fn map(self, change: impl FnOnce(Poly) -> Poly) -> Self {
        match self {
            Self::At(limit) => Self::At(change(limit)),
            other => other,
        }
    }
}

/// The fact `varying + known >= 0`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Row {
    varying: Poly,
    known: Poly,
}

impl Row {
    pub fn new(atoms: &Atoms, poly: &Poly) -> Self {
        let (varying, known) = atoms.split(poly);
        Self { varying, known }
    }

    fn terms(&self) -> usize {
        self.varying.terms().len() + self.known.terms().len()
    }

    fn whole(&self) -> Poly {
        &self.varying + &self.known
    }

    fn factor(&self, atom: Atom) -> Poly {
        self.varying.around(atom).0
    }
}

/// A row that bounds an atom from one side, and the size of the atom's coefficient in it.
struct Side {
    size: Poly,
    row: Poly,
}

/// Whether a coefficient is a difference, of two strides say, which may well have either sign.
pub fn is_mixed(poly: &Poly) -> bool {
    poly.terms()
        .iter()
        .any(|term| (term.1 > 0) != (poly.leading() > 0))
}

fn is_unit(poly: &Poly) -> bool {
    matches!(poly.as_constant(), Some(1 | -1))
}

impl Solver {
    /// The greatest value of `objective` under `rows`.
    pub(super) fn eliminate(&mut self, objective: &Poly, rows: Vec<Row>) -> Limit {
        if !self.spend(rows.iter().map(Row::terms).sum()) {
            return Limit::Unbounded;
        }
        let Some(mut rows) = self.normalize(rows) else {
            return Limit::Never;
        };
        let (mut rest, known) = self.atoms.split(objective);
        let mut total = Limit::At(known);
        while let Some(&seed) = self.atoms.varying(&rest).last() {
            let tied = connected(
                seed,
                rows.iter()
                    .map(|row| self.atoms.varying(&row.varying))
                    .collect(),
            );
            let (part, others) = rest.partition(|term, _| term.atoms().any(|a| tied.contains(&a)));
            let own = rows
                .extract_if(.., |row| row.varying.atoms().any(|a| tied.contains(&a)))
                .collect();
            // Without its common factor, one problem serves an index and all its byte offsets.
            let factor = self.common_factor(&part);
            self.require(factor.clone());
            let part = part.over(&factor).unwrap_or(Poly::LOST);
            total = total.plus(self.remembered(part, own).map(|limit| limit * factor));
            rest = others;
        }
        total
    }

    fn remembered(&mut self, objective: Poly, rows: Vec<Row>) -> Limit {
        let key = (objective, rows);
        if let Some((limit, needs)) = self.solved.get(&key) {
            self.needs.add(needs);
            return limit.clone();
        } else if !self.spend(key.1.iter().map(Row::terms).sum::<usize>() + 1) {
            return Limit::Unbounded;
        }
        let outer = std::mem::take(&mut self.needs);
        let limit = self.guarded(&key.0, &key.1);
        if self.spend(0) {
            self.solved.insert(key, (limit.clone(), self.needs.clone()));
        }
        self.needs.add(&outer);
        limit
    }

    /// Like [`Self::reduce`], but favours a guard on the very objective, which is the likeliest
    /// reason for it to stay in bounds.
    fn guarded(&mut self, objective: &Poly, rows: &[Row]) -> Limit {
        let before = self.needs.clone();
        let limit = self.reduce(objective, rows);
        let Some(guard) = rows.iter().find(|row| (&row.varying + objective).is_zero()) else {
            return limit;
        };
        // The test of an unrolled loop leaves out the steps that each trip reaches ahead.
        let is_loop = objective
            .atoms()
            .any(|atom| self.atoms[atom].definition == Definition::Counter);
        let is_useful = |limit: &Poly| {
            is_loop || objective.as_atom().is_some() || self.atoms.weight(limit) <= HEAVY / 2
        };
        match limit {
            Limit::Never => Limit::Never,
            Limit::At(limit) if is_useful(&limit) => {
                let likely = self.tighter(&guard.known, &limit);
                Limit::At(self.atoms.min(&likely, &guard.known))
            }
            _ => {
                self.needs = before;
                Limit::At(guard.known.clone())
            }
        }
    }

    /// The lesser of two bounds; or, if that is much work for the test, the one that is likely less.
    pub(super) fn tighter(&mut self, a: &Poly, b: &Poly) -> Poly {
        let least = self.atoms.min(a, b);
        let weight = self.atoms.weight(&least);
        if weight <= LIGHT {
            return least;
        }
        let pairs = || self.atoms.samples(a).into_iter().zip(self.atoms.samples(b));
        let wins = |order| pairs().filter(|(a, b)| a.cmp(b) == order).count();
        let wins = [wins(Ordering::Less), wins(Ordering::Greater)];
        if weight <= HEAVY && !wins.contains(&0) {
            return least;
        }
        let rank = |&(poly, wins): &(&Poly, usize)| {
            (poly.is_lost(), Reverse(wins), self.atoms.weight(poly))
        };
        std::cmp::min_by_key((a, wins[0]), (b, wins[1]), rank)
            .0
            .clone()
    }

    fn require(&mut self, condition: Poly) {
        if !self.atoms.is_natural(&condition) {
            self.needs.add(&Needs::one(condition));
        }
    }

    /// The likely sign of a known polynomial. The caller requires what it relies on.
    fn sign(&self, poly: &Poly) -> i64 {
        if is_mixed(poly)
            && let Some(sign) = [1, -1]
                .into_iter()
                .find(|&sign| self.strides.contains(&(poly * sign).primitive()))
        {
            return sign;
        }
        let negative = self.atoms.samples(poly)[LARGE] < 0 || self.atoms.range(poly).high <= 0;
        if negative { -1 } else { 1 }
    }

    /// The greatest known term that divides all coefficients, likely positive.
    fn common_factor(&self, varying: &Poly) -> Poly {
        let factors: Vec<_> = self
            .atoms
            .varying(varying)
            .iter()
            .map(|&a| varying.around(a).0)
            .collect();
        let content = Poly::content(&factors);
        &content * self.sign(&content)
    }

    /// Divides each row by its common factor, and keeps the strongest of those that are parallel.
    /// Gives `None` if the rows contradict each other.
    fn normalize(&mut self, rows: Vec<Row>) -> Option<Vec<Row>> {
        let mut kept: Vec<Row> = Vec::new();
        for row in rows.into_iter().filter(|row| !row.varying.is_lost()) {
            let factor = match self.atoms.varying(&row.varying)[..] {
                [] if self.atoms.range(&row.known).high < 0 => return None,
                [] => continue,
                [only] => row.factor(only) * self.sign(&row.factor(only)),
                _ => self.common_factor(&row.varying),
            };
            let Some(varying) = row.varying.over(&factor) else {
                continue;
            };
            self.require(&factor - 1);
            let mut known = self.atoms.div(&row.known, &factor);
            let parallel = kept.iter().position(|other| other.varying == varying);
            if let Some(index) = parallel {
                known = self.tighter(&kept[index].known, &known);
            }
            match parallel {
                _ if known.is_lost() => {}
                Some(index) => kept[index].known = known,
                None => kept.push(Row { varying, known }),
            }
        }
        kept.truncate(MAX_ROWS);
        kept.sort_unstable();
        let contradicts =
            |row| slack(row, &kept).is_some_and(|slack| self.atoms.range(&slack).high < 0);
        (!kept.iter().any(contradicts)).then_some(kept)
    }

    /// Removes one atom from a problem whose atoms are all tied together.
    fn reduce(&mut self, objective: &Poly, rows: &[Row]) -> Limit {
        let mut atoms: Vec<_> = rows
            .iter()
            .flat_map(|row| self.atoms.varying(&row.varying))
            .collect();
        atoms.sort_unstable_by(|a, b| b.cmp(a));
        atoms.dedup();
        for row in rows
            .iter()
            .filter(|row| slack(row, rows).is_some_and(|slack| slack.is_zero()))
        {
            if let Some(&atom) = atoms.iter().find(|&&atom| is_unit(&row.factor(atom))) {
                let value = Poly::from(atom) - row.whole() * row.factor(atom);
                let replace =
                    |row: &Row| Row::new(&self.atoms, &row.whole().substitute(atom, &value));
                let rows = rows.iter().map(replace).collect();
                return self.eliminate(&objective.substitute(atom, &value), rows);
            }
        }
        if let Some((objective, rows)) = self.fuse(objective, rows, &atoms) {
            return self.eliminate(&objective, rows);
        }
        let Some(&atom) = atoms
            .iter()
            .min_by_key(|&&atom| self.cost(atom, objective, rows))
        else {
            return Limit::Unbounded;
        };
        let (below, above, mut rest) = self.sides(atom, rows);
        let pairs = below
            .iter()
            .flat_map(|low| above.iter().map(move |high| (low, high)));
        for (low, high) in pairs.take(MAX_ROWS) {
            let sum = self.cancel(low, high);
            rest.extend(Some(Row::new(&self.atoms, &sum)).filter(|row| row.terms() <= MAX_TERMS));
        }
        let factor = objective.around(atom).0;

        if factor.is_zero() {
            self.eliminate(objective, rest)
        } else if !is_mixed(&factor) {
            let sign = self.sign(&factor);
            self.require(&factor * sign);
            self.push(
                objective,
                &(factor * sign),
                if sign > 0 { &above } else { &below },
                &rest,
            )
        } else {
            let up = self.push(objective, &factor, &above, &rest);
            match (up, self.push(objective, &-&factor, &below, &rest)) {
                (Limit::At(up), Limit::At(down)) => Limit::At(self.atoms.when(&factor, &up, &down)),
                _ => Limit::Unbounded,
            }
        }
    }

    /// Prefers an atom that leaves the bound exact, and then one that makes little work.
    fn cost(&self, atom: Atom, objective: &Poly, rows: &[Row]) -> impl Ord + use<> {
        let factors = rows
            .iter()
            .map(|row| row.factor(atom))
            .filter(|factor| !factor.is_zero());
        let (below, above): (Vec<_>, Vec<_>) = factors.partition(|factor| self.sign(factor) > 0);
        let rough = |side: &[Poly]| !side.iter().all(is_unit);
        let pairs = below.len() * above.len();
        let factor = objective.around(atom).0;
        if factor.is_zero() {
            return (rough(&below) && rough(&above), false, 0, pairs);
        }
        let side = if self.sign(&factor) > 0 { above } else { below };
        (
            rough(&side),
            side.iter().any(|size| factor.over(size).is_none()),
            side.len(),
            pairs,
        )
    }

    /// The rows that bound `atom` from below and from above, and the others.
    fn sides(&mut self, atom: Atom, rows: &[Row]) -> (Vec<Side>, Vec<Side>, Vec<Row>) {
        let (mut below, mut above, mut rest) = (Vec::new(), Vec::new(), Vec::new());
        for row in rows {
            let factor = row.factor(atom);
            let sign = self.sign(&factor);
            let side = Side {
                size: factor * sign,
                row: row.whole(),
            };
            match sign {
                _ if side.size.is_zero() => rest.push(row.clone()),
                1 => below.push(side),
                _ => above.push(side),
            }
        }
        (below, above, rest)
    }

    /// A positive combination of two rows in which their atom cancels.
    fn cancel(&mut self, low: &Side, high: &Side) -> Poly {
        let (for_low, for_high) = lowest_terms(&high.size, &low.size);
        self.require(for_low.clone());
        self.require(for_high.clone());
        for_low * &low.row + for_high * &high.row
    }

    /// Moves an atom, whose coefficient in `objective` has the size `size`, to the nearest of `sides`.
    fn push(&mut self, objective: &Poly, size: &Poly, sides: &[Side], rest: &[Row]) -> Limit {
        let mut least = Limit::Unbounded;
        for side in sides {
            let (times, scale) = lowest_terms(size, &side.size);
            let scaled = objective * &scale + times * &side.row;
            let before = self.needs.clone();
            self.require(&side.size - 1);
            self.require(&scale - 1);
            let limit = self
                .eliminate(&scaled, rest.to_vec())
                .map(|limit| self.atoms.div(&limit, &scale));
            match (&least, limit) {
                (_, Limit::Never) => return Limit::Never,
                (Limit::At(other), Limit::At(limit)) if !limit.is_lost() => {
                    least = Limit::At(self.tighter(other, &limit));
                }
                (_, Limit::At(limit)) if !limit.is_lost() => least = Limit::At(limit),
                _ => self.needs = before,
            }
        }
        least
    }

    /// Replaces two atoms by one, if they only ever occur as `fine + step * coarse`: a thread and
    /// its block, say. That spares the test a division.
    fn fuse(&mut self, objective: &Poly, rows: &[Row], atoms: &[Atom]) -> Option<(Poly, Vec<Row>)> {
        let (own, shared): (Vec<_>, Vec<_>) = rows
            .iter()
            .partition(|row| self.atoms.varying(&row.varying).len() == 1);
        let column = |atom| -> Vec<Poly> {
            let polys = shared.iter().map(|row| &row.varying).chain([objective]);
            polys.map(|poly| poly.around(atom).0).collect()
        };
        let columns: Vec<_> = atoms.iter().map(|&atom| (atom, column(atom))).collect();
        let mut pairs = columns.iter().flat_map(|a| {
            columns
                .iter()
                .filter(move |b| a.0 != b.0)
                .map(move |b| (a, b))
        });
        let (fine, coarse, step) = pairs.find_map(|((fine, small), (coarse, large))| {
            let pairs = || small.iter().zip(large);
            let step = pairs()
                .find(|pair| !pair.0.is_zero())
                .and_then(|(a, b)| b.over(a))?;
            let parallel = pairs().all(|(a, b)| a.is_zero() == b.is_zero() && a * &step == *b);
            parallel.then_some((*fine, *coarse, step))
        })?;

        let without = |poly: &Poly| poly.around(coarse).1;
        let mut fused: Vec<_> = shared
            .iter()
            .map(|row| Row {
                varying: without(&row.varying),
                known: row.known.clone(),
            })
            .collect();
        let bound = |atom, sign: i64| {
            own.iter()
                .find(|row| row.varying == Poly::from(atom) * sign)
        };
        for side in [1, -1] {
            let reach = |sign| bound(coarse, side * sign).map(|row| &row.known * &step * sign);
            let reach = match (reach(1), reach(-1)) {
                (Some(up), Some(down)) if is_mixed(&step) => {
                    Some(self.atoms.when(&step, &up, &down))
                }
                _ => {
                    let sign = self.sign(&step);
                    self.require(&step * sign);
                    reach(sign)
                }
            };
            if let (Some(own), Some(reach)) = (bound(fine, side), reach) {
                fused.push(Row {
                    varying: own.varying.clone(),
                    known: &own.known + reach,
                });
            }
        }
        let is_other = |row: &&&Row| {
            row.varying
                .atoms()
                .all(|atom| atom != fine && atom != coarse)
        };
        fused.extend(own.iter().filter(is_other).map(|&row| row.clone()));
        Some((without(objective), fused))
    }
}

/// The room between `row` and its opposite among `rows`, if there is one.
fn slack(row: &Row, rows: &[Row]) -> Option<Poly> {
    let opposite = -&row.varying;
    rows.iter()
        .find(|other| other.varying == opposite)
        .map(|other| &row.known + &other.known)
}

/// The fraction `a / b`, reduced.
fn lowest_terms(a: &Poly, b: &Poly) -> (Poly, Poly) {
    if let Some(quotient) = a.over(b) {
        return (quotient, 1.into());
    } else if let Some(quotient) = b.over(a) {
        return (1.into(), quotient);
    }
    let common = Poly::from(Poly::content([a, b]).leading());
    a.over(&common)
        .zip(b.over(&common))
        .unwrap_or((Poly::LOST, Poly::LOST))
}
