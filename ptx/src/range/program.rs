//! The straight-line program that a test runs, its compiler, and the host's interpreter.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::atoms::{Atoms, Definition, Input};
use super::interval::Interval;
use super::poly::{Atom, Monomial, Poly};
use super::position;
use crate::{Launch, Resolved};

/// The most values in a program, which all fit on the stack.
const MAX_SLOTS: usize = 1024;
/// Most programs have no more than this, and need not clear room for more.
const FEW_SLOTS: usize = 128;

/// An operation on up to three exact integers `a`, `b` and `c`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Function {
    /// `a * b + c`.
    MulAdd,
    /// The lesser of `a` and `b`.
    Min,
    /// `a / max(b, 1)`, rounded down.
    Div,
    /// `b` if `a` is not negative, and else `c`.
    When,
    /// The bits that are set in both `a` and `b`.
    And,
    /// Two to the power `a`, with `a` clamped to `0..=62`.
    Power,
    /// The least `2^n - 1` that is not below `a`.
    Fill,
}

impl Function {
    /// The result, unless it overflows.
    #[inline]
    pub fn evaluate(self, a: i64, b: i64, c: i64) -> Option<i64> {
        Some(match self {
            Self::MulAdd => a.checked_mul(b)?.checked_add(c)?,
            Self::Min => a.min(b),
            Self::Div if b.max(1).count_ones() == 1 => a >> b.max(1).trailing_zeros(),
            Self::Div => a.div_euclid(b),
            Self::When => {
                if a >= 0 {
                    b
                } else {
                    c
                }
            }
            Self::And => a & b,
            Self::Power => 1 << a.clamp(0, 62),
            Self::Fill => i64::MAX >> (a.max(0).leading_zeros() - 1),
        })
    }

    /// The range of the result, given those of the arguments.
    pub fn range(self, [a, b, c]: [Interval; 3]) -> Interval {
        let rising =
            |bound: i128| self.evaluate(i64::try_from(bound.max(0)).unwrap_or(i64::MAX), 0, 0);
        match self {
            Self::MulAdd => a.times(b).plus(c),
            Self::Min => a.min(b),
            Self::Div => a.over(b),
            Self::When => b.hull(c),
            Self::And if b.low >= 0 => Interval::new(0, b.high),
            Self::And => Interval::ANY,
            Self::Power | Self::Fill => Interval::new(
                rising(a.low).unwrap_or(0),
                rising(a.high).unwrap_or(i64::MAX),
            ),
        }
    }
}

/// A number that the host knows at a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum LaunchValue {
    /// An integer in the packed parameters.
    Param {
        offset: u32,
        bytes: u8,
        signed: bool,
    },
    /// Threads in a block, along an axis.
    Block(u8),
    /// Blocks in the grid, along an axis.
    Grid(u8),
    /// Bytes of dynamic shared memory.
    DynamicShared,
    /// The first byte of the live object of the pointer at this offset of the parameters.
    Start(u32),
    /// The end of that object. Without one, it lies before the start.
    End(u32),
}

/// The position of a value among a program's constants, inputs and results, in this order.
type Slot = u16;

/// What a program can start from.
pub trait Source: Copy + PartialEq {
    /// The inputs to load for an atom, side by side, of which the atom is the one at the index.
    fn of(definition: &Definition) -> Option<(Vec<Self>, usize)>;
}

impl Source for Input {
    fn of(definition: &Definition) -> Option<(Vec<Self>, usize)> {
        match *definition {
            Definition::Input(input) => Some((vec![input], 0)),
            _ => None,
        }
    }
}

impl Source for LaunchValue {
    fn of(definition: &Definition) -> Option<(Vec<Self>, usize)> {
        let Definition::Launch(value) = *definition else {
            return None;
        };
        // Both ends of an object stand together, so that it is looked up once.
        Some(match value {
            Self::Start(offset) => (vec![value, Self::End(offset)], 0),
            Self::End(offset) => (vec![Self::Start(offset), value], 1),
            _ => (vec![value], 0),
        })
    }
}

/// Computes known polynomials from inputs of type `I`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Program<I> {
    /// The first values.
    pub constants: Vec<i64>,
    /// What the next values are read from.
    pub inputs: Vec<I>,
    /// How each further value follows from earlier ones.
    pub steps: Vec<(Function, [Slot; 3])>,
    /// The values that are asked for.
    pub outputs: Vec<Slot>,
}

impl<I: Source> Program<I> {
    /// A program with `outputs` as its outputs, unless it would be too long.
    pub(super) fn compile(atoms: &Atoms, outputs: &[Poly]) -> Option<Self> {
        let mut compiler = Compiler {
            atoms,
            program: Self {
                constants: Vec::new(),
                inputs: Vec::new(),
                steps: Vec::new(),
                outputs: Vec::new(),
            },
            places: FxHashMap::default(),
            steps: Vec::new(),
            numbered: FxHashMap::default(),
        };
        let outputs: Vec<_> = outputs
            .iter()
            .map(|poly| compiler.poly(poly, 0))
            .collect::<Option<_>>()?;
        let Compiler {
            mut program, steps, ..
        } = compiler;
        let (constants, inputs) = (program.constants.len(), program.inputs.len());
        let slot = |place| {
            let index = match place {
                Place::Constant(index) => index,
                Place::Input(index) => constants + index,
                Place::Step(index) => constants + inputs + index,
            };
            Slot::try_from(index).unwrap_or(Slot::MAX)
        };
        program.steps = steps
            .into_iter()
            .map(|(function, places)| (function, places.map(slot)))
            .collect();
        program.outputs = outputs.into_iter().map(slot).collect();
        (program.len() <= MAX_SLOTS).then_some(program)
    }

    /// How many values a run loads or computes.
    pub(super) fn len(&self) -> usize {
        self.constants.len() + self.inputs.len() + self.steps.len()
    }
}

impl Program<LaunchValue> {
    /// How many of the outputs, from the first, are not negative. An overflow makes that none.
    pub fn run(&self, launch: &Launch<'_>, resolve: &mut dyn FnMut(u64) -> Resolved) -> usize {
        let passed = match self.len() {
            length if length <= FEW_SLOTS => self.run_in::<FEW_SLOTS>(launch, resolve),
            length if length <= MAX_SLOTS => self.run_in::<MAX_SLOTS>(launch, resolve),
            _ => None,
        };
        passed.unwrap_or(0)
    }

    fn run_in<const SLOTS: usize>(
        &self,
        launch: &Launch<'_>,
        resolve: &mut dyn FnMut(u64) -> Resolved,
    ) -> Option<usize> {
        let mut slots = [0; SLOTS];
        let (constants, inputs) = slots.split_at_mut(self.constants.len());
        constants.copy_from_slice(&self.constants);
        let mut object = (None, [0; 2]);
        let mut bounds = |offset| {
            if object.0 != Some(offset) {
                let pointer = param(launch, offset, 8, false)?.cast_unsigned();
                let bounds = match resolve(pointer) {
                    Resolved::Live { base, size, .. } => [
                        base.try_into().ok()?,
                        base.checked_add(size)?.try_into().ok()?,
                    ],
                    _ => [0, -1],
                };
                object = (Some(offset), bounds);
            }
            Some(object.1)
        };
        for (slot, &input) in inputs.iter_mut().zip(&self.inputs) {
            let along =
                |sizes: &[u32; 3], axis: u8| sizes.get(usize::from(axis)).map(|&size| size.into());
            *slot = match input {
                LaunchValue::Param {
                    offset,
                    bytes,
                    signed,
                } => param(launch, offset, bytes, signed),
                LaunchValue::Block(axis) => along(&launch.block, axis),
                LaunchValue::Grid(axis) => along(&launch.grid, axis),
                LaunchValue::DynamicShared => Some(launch.dynamic_shared.into()),
                LaunchValue::Start(offset) => bounds(offset).map(|bounds| bounds[0]),
                LaunchValue::End(offset) => bounds(offset).map(|bounds| bounds[1]),
            }?;
        }
        for (next, &(function, arguments)) in
            (self.constants.len() + self.inputs.len()..).zip(&self.steps)
        {
            let [a, b, c] = arguments.map(|slot| slots[usize::from(slot) % SLOTS]);
            // Most steps are of one kind, which a plain branch predicts better than a jump table.
            slots[next % SLOTS] = if function == Function::MulAdd {
                Function::MulAdd.evaluate(a, b, c)
            } else {
                function.evaluate(a, b, c)
            }?;
        }
        Some(
            self.outputs
                .iter()
                .take_while(|&&slot| slots[usize::from(slot) % SLOTS] >= 0)
                .count(),
        )
    }
}

fn param(launch: &Launch<'_>, offset: u32, bytes: u8, signed: bool) -> Option<i64> {
    let rest = launch.params.get(offset as usize..)?;
    Some(match (bytes, signed) {
        (8, _) => i64::from_le_bytes(*rest.first_chunk()?),
        (4, _) => i32::from_le_bytes(*rest.first_chunk()?).into(),
        (2, true) => i16::from_le_bytes(*rest.first_chunk()?).into(),
        (2, false) => u16::from_le_bytes(*rest.first_chunk()?).into(),
        (_, true) => rest.first()?.cast_signed().into(),
        (_, false) => (*rest.first()?).into(),
    })
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Place {
    Constant(usize),
    Input(usize),
    Step(usize),
}

/// How deep atoms may be nested in a program.
const MAX_DEPTH: u32 = 256;

struct Compiler<'a, I> {
    atoms: &'a Atoms,
    program: Program<I>,
    steps: Vec<(Function, [Place; 3])>,
    places: FxHashMap<Atom, Place>,
    numbered: FxHashMap<(Function, [Place; 3]), Place>,
}

impl<I: Source> Compiler<'_, I> {
    fn constant(&mut self, value: i64) -> Place {
        Place::Constant(position(&mut self.program.constants, value))
    }

    fn step(&mut self, function: Function, places: [Place; 3]) -> Place {
        *self.numbered.entry((function, places)).or_insert_with(|| {
            self.steps.push((function, places));
            Place::Step(self.steps.len() - 1)
        })
    }

    fn atom(&mut self, atom: Atom, depth: u32) -> Option<Place> {
        if let Some(&place) = self.places.get(&atom) {
            return Some(place);
        } else if depth == MAX_DEPTH || self.steps.len() > MAX_SLOTS {
            return None;
        }
        let place = match &self.atoms[atom].definition {
            Definition::Apply(function, [a, b, c]) => {
                let places = [
                    self.poly(a, depth + 1)?,
                    self.poly(b, depth + 1)?,
                    self.poly(c, depth + 1)?,
                ];
                self.step(*function, places)
            }
            definition => {
                let (inputs, own) = I::of(definition)?;
                let places: Vec<_> = inputs
                    .into_iter()
                    .map(|input| position(&mut self.program.inputs, input))
                    .collect();
                Place::Input(places[own])
            }
        };
        self.places.insert(atom, place);
        Some(place)
    }

    fn product(&mut self, monomial: Monomial, depth: u32) -> Option<Place> {
        let Some(first) = monomial.atoms().next() else {
            return Some(self.constant(1));
        };
        let (first, rest) = (self.atom(first, depth)?, monomial.without(first)?);
        if rest == Monomial::ONE {
            return Some(first);
        }
        let places = [first, self.product(rest, depth)?, self.constant(0)];
        Some(self.step(Function::MulAdd, places))
    }

    fn poly(&mut self, poly: &Poly, depth: u32) -> Option<Place> {
        if poly.is_lost() {
            return None;
        }
        let mut sum = Some(poly.constant_term())
            .filter(|&c| c != 0)
            .map(|c| self.constant(c));
        // A lone atom makes a start that costs no step.
        let mut terms: Vec<_> = poly
            .terms()
            .iter()
            .filter(|term| term.0 != Monomial::ONE)
            .collect();
        terms.sort_by_key(|term| (term.1 != 1, term.0.atoms().count()));
        for &(monomial, factor) in terms {
            let first = monomial.atoms().next()?;
            let rest = monomial.without(first)?;
            let [a, b] = match factor {
                1 => [self.atom(first, depth)?, self.product(rest, depth)?],
                _ => [self.product(monomial, depth)?, self.constant(factor)],
            };
            if sum.is_none() && factor == 1 && rest == Monomial::ONE {
                sum = Some(a);
            } else {
                let before = sum.unwrap_or_else(|| self.constant(0));
                sum = Some(self.step(Function::MulAdd, [a, b, before]));
            }
        }
        Some(sum.unwrap_or_else(|| self.constant(0)))
    }
}
