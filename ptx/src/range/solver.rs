//! Bounds a polynomial by a known one: picks the facts that bear on it, and splits its cases.

use rustc_hash::{FxHashMap, FxHashSet};

use super::atoms::{Atoms, Definition, LARGE, SMALL};
use super::eliminate::{Limit, Row};
use super::facts::{Fact, Needs, Value};
use super::poly::{Atom, Monomial, Poly};
use super::program::Function;

/// The most varying atoms in one problem.
const MAX_ATOMS: usize = 24;
/// The most work spent on one bound, in terms handled.
const WORK_PER_BOUND: usize = 12_000;
/// How deep cases may be nested.
const MAX_CHOICES: usize = 8;
/// The work of picking facts, besides that for each.
const GATHERING: usize = 8;
/// Stands for the bound of a case that cannot occur. Any number would be sound.
const NEVER: i64 = -1 << 40;

/// Finds bounds, within a budget.
#[derive(Default)]
pub struct Solver {
    pub atoms: Atoms,
    /// Work left for all bounds. Without any, nothing is bounded.
    pub fuel: usize,
    /// Work left for the bound under way.
    allowance: usize,
    /// Differences that the program scales an index by, and so likely positive.
    pub strides: FxHashSet<Poly>,
    /// What the bound under way relies on.
    pub(super) needs: Needs,
    bounds: FxHashMap<(Poly, Vec<Fact>), Option<Value>>,
    pub(super) solved: FxHashMap<(Poly, Vec<Row>), (Limit, Needs)>,
}

/// The case chosen for an atom, by index.
type Choice = (Atom, usize);

impl Solver {
    pub fn new(fuel: usize) -> Self {
        Self {
            fuel,
            ..Self::default()
        }
    }

    /// A known value that `poly` never exceeds while the facts of `context` hold.
    pub fn upper(&mut self, poly: &Poly, context: &[Fact]) -> Option<Value> {
        if !self.atoms.is_linear(poly) {
            return None;
        }
        // The accesses of an unrolled loop ask the same question again and again.
        let (varying, known) = self.atoms.split(poly);
        if varying.is_zero() {
            return Some(known.into());
        }
        let key = (varying, context.to_vec());
        let bound = match self.bounds.get(&key) {
            Some(bound) => bound.clone(),
            None if self.fuel == 0 => None,
            None => {
                let bound = self.search(&key.0, context);
                self.bounds.insert(key, bound.clone());
                bound
            }
        }?;
        Some(bound.with(&bound.poly + known)).filter(|bound| !bound.poly.is_lost())
    }

    fn search(&mut self, poly: &Poly, context: &[Fact]) -> Option<Value> {
        self.allowance = WORK_PER_BOUND.min(self.fuel);
        self.needs = Needs::default();
        let poly = match self.maximize(poly, context, &[]) {
            Limit::Never => NEVER.into(),
            Limit::At(limit) => limit,
            Limit::Unbounded => return None,
        };
        Some(Value {
            poly,
            needs: std::mem::take(&mut self.needs),
        })
    }

    pub fn lower(&mut self, poly: &Poly, context: &[Fact]) -> Option<Value> {
        self.upper(&-poly, context)
            .map(|bound| bound.with(-&bound.poly))
    }

    /// What makes `poly` not negative, unless that is unlikely to be met.
    pub fn prove(&mut self, poly: &Poly, context: &[Fact]) -> Option<Needs> {
        self.prove_trusting(poly, context, self.atoms.is_known(poly))
    }

    /// The same. With `trust`, an argument is taken to be as large as it needs to be, whatever it is
    /// on the made-up launches: they say nothing about `end - begin`.
    pub fn prove_trusting(&mut self, poly: &Poly, context: &[Fact], trust: bool) -> Option<Needs> {
        if self.atoms.is_natural(poly) {
            return Some(Needs::default());
        }
        let least = self.lower(poly, context)?;
        if let Some(needs) = self.implied(&least, context) {
            return Some(needs);
        }
        let samples = self.atoms.samples(&least.poly);
        let is_argument =
            |monomial: Monomial| monomial.atoms().any(|atom| self.atoms[atom].range.low < 0);
        let is_trusted = trust
            && least
                .poly
                .terms()
                .iter()
                .any(|term| term.1 > 0 && is_argument(term.0));
        (is_trusted || samples[SMALL] >= 0 || samples[LARGE] >= 0)
            .then(|| least.needs.and(&Needs::one(least.poly)))
    }

    /// Like [`Self::prove`], but for a claim that does not hang on the sizes in the launch.
    pub fn prove_always(&mut self, poly: &Poly, context: &[Fact]) -> Option<Needs> {
        let least = self.lower(poly, context)?;
        self.implied(&least, context)
    }

    /// What makes a known value not negative, if that is plain or one of the facts says so.
    fn implied(&self, value: &Value, context: &[Fact]) -> Option<Needs> {
        if self.atoms.is_natural(&value.poly) {
            return Some(value.needs.clone());
        }
        let implies = |fact: &&Fact| {
            self.atoms.is_known(&fact.poly) && self.atoms.is_natural(&(&value.poly - &fact.poly))
        };
        context
            .iter()
            .find(implies)
            .map(|fact| fact.needs.and(&value.needs))
    }

    /// A known polynomial that is negative only if the facts cannot all hold.
    pub fn liveness(&mut self, facts: &[Fact]) -> Poly {
        let mut tests = Vec::new();
        for fact in facts {
            if self.atoms.is_known(&fact.poly) {
                let valid = self.atoms.all(fact.needs.conditions().iter().cloned());
                tests.push(self.atoms.when(&valid, &fact.poly, &Poly::ZERO));
            }
        }
        self.atoms.all(tests)
    }

    /// Takes `work` from the budgets, and says whether any is left.
    pub(super) fn spend(&mut self, work: usize) -> bool {
        self.fuel = self.fuel.saturating_sub(work);
        self.allowance = self.allowance.saturating_sub(work);
        self.allowance > 0
    }

    fn maximize(&mut self, objective: &Poly, context: &[Fact], chosen: &[Choice]) -> Limit {
        let (mut rest, known) = self.atoms.split(objective);
        let mut total = Limit::At(known);
        // Atoms that no fact ties together are bounded apart, so their cases do not multiply.
        while let Some(&seed) = self.atoms.varying(&rest).last() {
            let gathered = self
                .spend(GATHERING + 2 * context.len())
                .then(|| self.gather(&rest, context, chosen));
            let Some((atoms, facts)) = gathered.flatten() else {
                return Limit::Unbounded;
            };
            let (tied, facts) = self.tied_to(seed, &atoms, facts, chosen);
            let (part, others) = rest.partition(|term, _| term.atoms().any(|a| tied.contains(&a)));
            total = total.plus(self.maximize_part(&part, &tied, facts, context, chosen));
            rest = others;
        }
        total
    }

    /// Bounds an objective whose `atoms` are all tied together by `facts`.
    fn maximize_part(
        &mut self,
        objective: &Poly,
        atoms: &[Atom],
        mut facts: Vec<Fact>,
        context: &[Fact],
        chosen: &[Choice],
    ) -> Limit {
        let is_open = |&atom: &Atom| {
            !self.atoms[atom].cases.is_empty() && chosen.iter().all(|choice| choice.0 != atom)
        };
        // A maximum in a count of trips is not held down by its own facts.
        let is_counted = |atom| {
            atoms
                .iter()
                .any(|&other| match &self.atoms[other].definition {
                    Definition::Apply(Function::Div, [dividend, ..]) => {
                        dividend.around(atom).0.leading() < 0
                    }
                    _ => false,
                })
        };
        let is_choice = |atom: Atom| self.atoms[atom].definition == Definition::Free;
        let is_lowered = |atom| objective.around(atom).0.leading() < 0;
        let open = atoms
            .iter()
            .copied()
            .filter(is_open)
            .map(|atom| (is_choice(atom), is_counted(atom), is_lowered(atom), atom))
            .max();
        let before = self.needs.clone();
        let mut whole = Limit::Unbounded;
        // That a minimum is below both its arguments is often enough, and spares splitting it.
        if !matches!(open, Some((true, ..))) {
            let mut objective = objective.clone();
            for &atom in atoms {
                self.detach_remainder(atom, &mut objective, &mut facts, context, chosen);
            }
            facts.iter().for_each(|fact| self.needs.add(&fact.needs));
            let rows = facts
                .iter()
                .map(|fact| Row::new(&self.atoms, &fact.poly))
                .collect();
            whole = self.eliminate(&objective, rows);
        }
        let atom = match (open, &whole) {
            (Some((.., atom)), Limit::Unbounded) | (Some((_, true, _, atom)), Limit::At(_)) => atom,
            _ => return whole,
        };
        let needs = std::mem::replace(&mut self.needs, before);
        match (self.over_cases(atom, objective, context, chosen), whole) {
            (Limit::Unbounded, whole) => {
                self.needs = needs;
                whole
            }
            (Limit::At(split), Limit::At(whole)) => {
                self.needs.add(&needs);
                Limit::At(self.tighter(&split, &whole))
            }
            (split, _) => split,
        }
    }

    /// If the quotient `atom` only serves to form a remainder, such as a lane, lets it stand for that
    /// remainder and cuts its tie to the dividend. The problem then falls into small parts.
    fn detach_remainder(
        &mut self,
        atom: Atom,
        objective: &mut Poly,
        facts: &mut Vec<Fact>,
        context: &[Fact],
        chosen: &[Choice],
    ) -> Option<()> {
        let Definition::Apply(Function::Div, [dividend, divisor, _]) =
            self.atoms[atom].definition.clone()
        else {
            return None;
        };
        let parts = self.atoms.varying(&dividend);
        if !self.atoms.is_natural(&dividend)
            || parts.iter().any(|&part| {
                !matches!(
                    self.atoms[part].definition,
                    Definition::Free | Definition::Counter
                ) || !self.atoms[part].cases.is_empty()
            })
        {
            return None;
        }
        let fold = |poly: &Poly| {
            let (factor, rest) = poly.around(atom);
            let times = (-factor).over(&divisor)?;
            let folded = rest + (Poly::from(atom) - &dividend) * &times;
            (times.is_zero() || folded.atoms().all(|other| !parts.contains(&other)))
                .then_some(folded)
        };
        let folded =
            fold(objective).filter(|folded| folded.atoms().all(|other| !parts.contains(&other)))?;
        let rows: Vec<_> = facts
            .iter()
            .map(|fact| Some(fact.with(fold(&fact.poly)?)))
            .collect::<Option<_>>()?;
        (*objective, *facts) = (folded, rows);
        let plain: Vec<_> = context
            .iter()
            .filter(|fact| {
                self.atoms
                    .varying(&fact.poly)
                    .iter()
                    .all(|other| parts.contains(other))
            })
            .cloned()
            .collect();
        if let Limit::At(most) = self.maximize(&dividend, &plain, chosen) {
            facts.push((most - Poly::from(atom)).into());
        }
        Some(())
    }

    fn over_cases(
        &mut self,
        atom: Atom,
        objective: &Poly,
        context: &[Fact],
        chosen: &[Choice],
    ) -> Limit {
        let mut greatest = Limit::Never;
        for (index, case) in self.atoms[atom].cases.clone().iter().enumerate() {
            let live = self.liveness(&case.facts);
            let facts: Vec<_> = case.facts.iter().chain(context).cloned().collect();
            let chosen = [chosen, &[(atom, index)]].concat();
            let objective = self.settle(objective, &chosen);
            let limit = match chosen.len() <= MAX_CHOICES && self.atoms.is_linear(&objective) {
                true => self.maximize(&objective, &facts, &chosen),
                false => Limit::Unbounded,
            };
            greatest = match (greatest, limit) {
                (Limit::Unbounded, _) | (_, Limit::Unbounded) => return Limit::Unbounded,
                (before, Limit::Never) => before,
                (Limit::Never, Limit::At(limit)) => {
                    Limit::At(self.atoms.when(&live, &limit, &NEVER.into()))
                }
                (Limit::At(before), Limit::At(limit)) => {
                    let either = self.atoms.max(&before, &limit);
                    Limit::At(self.atoms.when(&live, &either, &before))
                }
            };
        }
        greatest
    }

    /// `poly` with the chosen cases in place of their atoms.
    fn settle(&self, poly: &Poly, chosen: &[Choice]) -> Poly {
        // A case mentions only older atoms, so the newest goes first.
        let mut poly = poly.clone();
        while let Some(&(atom, index)) = chosen
            .iter()
            .filter(|choice| poly.atoms().any(|atom| atom == choice.0))
            .max()
        {
            poly = poly.substitute(atom, &self.atoms[atom].cases[index].value);
        }
        poly
    }

    /// The atoms that `objective` is made from, and the facts that speak of nothing else.
    fn gather(
        &self,
        objective: &Poly,
        context: &[Fact],
        chosen: &[Choice],
    ) -> Option<(Vec<Atom>, Vec<Fact>)> {
        let mut waiting: Vec<_> = context
            .iter()
            .map(|f| f.with(self.settle(&f.poly, chosen)))
            .collect();
        let (mut atoms, mut facts) = (Vec::new(), Vec::<Fact>::new());
        let mut found = self.atoms.varying(objective);
        while !found.is_empty() {
            while let Some(atom) = found.pop() {
                if atoms.contains(&atom) {
                    continue;
                } else if atoms.len() == MAX_ATOMS {
                    return None;
                }
                atoms.push(atom);
                let info = &self.atoms[atom];
                let needs = match &info.definition {
                    Definition::Apply(Function::Div, [_, divisor, _])
                        if divisor.as_constant().is_none() =>
                    {
                        Needs::one(divisor - 1)
                    }
                    _ => Needs::default(),
                };
                for fact in &info.facts {
                    let fact = self.settle(fact, chosen);
                    found.extend(self.atoms.varying(&fact));
                    facts.push(Fact {
                        poly: fact,
                        needs: needs.clone(),
                    });
                }
            }
            // A guard such as `tid < 15 - trip` bounds the thread, though the trip is not asked about.
            let bears = |fact: &mut Fact| {
                let follows = |atom| self.follows_from(atom, &atoms, chosen, 0);
                fact.poly
                    .atoms()
                    .all(|atom| follows(atom) || self.atoms[atom].definition == Definition::Counter)
                    && fact
                        .poly
                        .atoms()
                        .any(|atom| !self.atoms[atom].known && follows(atom))
            };
            for fact in waiting.extract_if(.., bears) {
                found.extend(self.atoms.varying(&fact.poly));
                facts.push(fact);
            }
        }
        facts.retain(|fact| self.atoms.is_linear(&fact.poly));
        Some((atoms, facts))
    }

    /// Whether `atom` is known, one of `atoms`, or a function of such.
    pub fn follows_from(&self, atom: Atom, atoms: &[Atom], chosen: &[Choice], depth: u32) -> bool {
        let info = &self.atoms[atom];
        match &info.definition {
            _ if info.known || atoms.contains(&atom) => true,
            Definition::Apply(_, arguments) if depth < 3 => arguments.iter().all(|argument| {
                let argument = self.settle(argument, chosen);
                argument
                    .atoms()
                    .all(|inner| self.follows_from(inner, atoms, chosen, depth + 1))
            }),
            _ => false,
        }
    }

    /// Those of `atoms` and `facts` that a chain of facts or cases leads to from `seed`.
    fn tied_to(
        &self,
        seed: Atom,
        atoms: &[Atom],
        mut facts: Vec<Fact>,
        chosen: &[Choice],
    ) -> (Vec<Atom>, Vec<Fact>) {
        let mut links: Vec<_> = facts
            .iter()
            .map(|fact| self.atoms.varying(&fact.poly))
            .collect();
        for &atom in atoms {
            links.push(if self.atoms[atom].cases.is_empty() {
                vec![atom]
            } else {
                self.sources_within(&atom.into(), chosen)
            });
        }
        let tied = connected(seed, links);
        facts.retain(|fact| fact.poly.atoms().any(|atom| tied.contains(&atom)));
        let is_tied = |atom: &Atom| tied.contains(atom);
        (atoms.iter().copied().filter(is_tied).collect(), facts)
    }

    /// The varying atoms of `poly`, and those that they are made from.
    pub fn sources(&self, poly: &Poly) -> Vec<Atom> {
        self.sources_within(poly, &[])
    }

    fn sources_within(&self, poly: &Poly, chosen: &[Choice]) -> Vec<Atom> {
        let mut sources = self.atoms.varying(poly);
        let mut next = 0;
        while let Some(&source) = sources.get(next).filter(|_| next < MAX_ATOMS) {
            let info = &self.atoms[source];
            let cases = info.cases.iter().flat_map(|case| {
                case.facts
                    .iter()
                    .map(|fact| &fact.poly)
                    .chain([&case.value])
            });
            for poly in cases.chain(&info.facts) {
                for atom in self.atoms.varying(&self.settle(poly, chosen)) {
                    if !sources.contains(&atom) {
                        sources.push(atom);
                    }
                }
            }
            next += 1;
        }
        sources
    }
}

/// The atoms that can be reached from `seed` through groups that overlap.
pub fn connected(seed: Atom, mut groups: Vec<Vec<Atom>>) -> Vec<Atom> {
    let mut reached = vec![seed];
    while let Some(index) = groups
        .iter()
        .position(|group| group.iter().any(|a| reached.contains(a)))
    {
        reached.extend(groups.swap_remove(index));
        reached.sort_unstable();
        reached.dedup();
    }
    reached
}
