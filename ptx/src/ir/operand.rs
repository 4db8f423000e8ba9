//! Parses operands by their shape alone.

use super::body::BodyParser;
use super::lexer::{Result, integer, is_word};
use super::{Body, MAX_NESTING, Operand, Symbol, SymbolKind};

impl<'a> BodyParser<'_, 'a> {
    /// Operands separated by commas, up to and including `closer`.
    pub fn operands(&mut self, closer: &str, depth: usize) -> Result<Vec<Operand<'a>>> {
        if depth > MAX_NESTING {
            return Err(self
                .lexer
                .error(format!("brackets nest more than {MAX_NESTING} deep")));
        }
        let mut operands = Vec::new();
        while !self.lexer.eat(closer) {
            if !operands.is_empty() && !self.lexer.eat(",") {
                return Err(self.lexer.expected(&format!("`,` or `{closer}`")));
            }
            operands.push(self.operand(depth)?);
        }
        Ok(operands)
    }

    /// Operands of another `body`, with their names as they are meant here.
    pub fn copy_operands(
        &mut self,
        body: &Body<'a>,
        old: &[Operand<'a>],
    ) -> Result<Vec<Operand<'a>>> {
        old.iter().map(|one| self.copy_operand(body, one)).collect()
    }

    fn copy_operand(&mut self, body: &Body<'a>, old: &Operand<'a>) -> Result<Operand<'a>> {
        Ok(match *old {
            Operand::Register(id) => Operand::Register(self.register(body[id].name)?),
            Operand::Part(id, selector) => Operand::Part(self.register(body[id].name)?, selector),
            Operand::Not(id) => Operand::Not(self.register(body[id].name)?),
            Operand::Special(name) | Operand::Symbol(Symbol { name, .. }, 0) => self.resolve(name),
            Operand::Symbol(symbol, offset) => {
                let base = self.resolve(symbol.name);
                combine(vec![base, Operand::Punctuation("+"), Operand::Int(offset)])
            }
            // Labels are looked up last, as they may lie ahead.
            Operand::Label(id) => {
                let (name, kind) = (body[id].name, SymbolKind::Unknown);
                Operand::Symbol(Symbol { name, kind }, 0)
            }
            Operand::Address(ref base, offset) => {
                Operand::Address(Box::new(self.copy_operand(body, base)?), offset)
            }
            Operand::Pair(ref both) => {
                let [first, second] = both.each_ref().map(|one| self.copy_operand(body, one));
                Operand::Pair(Box::new([first?, second?]))
            }
            Operand::Indexed(ref items) => Operand::Indexed(self.copy_operands(body, items)?),
            Operand::Vector(ref items) => Operand::Vector(self.copy_operands(body, items)?),
            Operand::List(ref items) => Operand::List(self.copy_operands(body, items)?),
            Operand::Expression(ref items) => Operand::Expression(self.copy_operands(body, items)?),
            Operand::Int(_) | Operand::Float(_) | Operand::Sink | Operand::Punctuation(_) => {
                old.clone()
            }
        })
    }

    fn operand(&mut self, depth: usize) -> Result<Operand<'a>> {
        let first = self
            .atom(depth)?
            .ok_or_else(|| self.lexer.expected("an operand"))?;
        let Some(second) = self.atom(depth)? else {
            return Ok(first);
        };
        let mut atoms = vec![first, second];
        while let Some(atom) = self.atom(depth)? {
            atoms.push(atom);
        }
        Ok(combine(atoms))
    }

    fn atom(&mut self, depth: usize) -> Result<Option<Operand<'a>>> {
        if matches!(self.lexer.token, "" | "," | ";" | ")" | "]" | "}") {
            return Ok(None);
        }
        Ok(Some(match self.lexer.bump() {
            "{" => Operand::Vector(self.operands("}", depth + 1)?),
            "(" => Operand::List(self.operands(")", depth + 1)?),
            "[" => bracketed(self.operands("]", depth + 1)?),
            token if is_word(token) => self.resolve(token),
            token if token.starts_with(|c: char| c.is_ascii_digit()) => integer(token)
                .map_or(Operand::Float(token), |value| {
                    Operand::Int(value.cast_signed())
                }),
            token => Operand::Punctuation(token),
        }))
    }
}

/// The sum of terms such as `+4`, `+-8` and `-2`, if that is all that `atoms` holds.
fn constant_sum(atoms: &[Operand<'_>]) -> Option<i64> {
    let (mut sum, mut sign) = (0_i64, 1);
    for atom in atoms {
        match atom {
            Operand::Punctuation("+") => {}
            Operand::Punctuation("-") => sign = -sign,
            Operand::Int(value) => {
                sum = sum.wrapping_add(value.wrapping_mul(std::mem::replace(&mut sign, 1)))
            }
            _ => return None,
        }
    }
    Some(sum)
}

fn combine(atoms: Vec<Operand<'_>>) -> Operand<'_> {
    if let Some(value) = constant_sum(&atoms) {
        return Operand::Int(value);
    }
    match &atoms[..] {
        [Operand::Punctuation("!"), Operand::Register(register)] => Operand::Not(*register),
        [first, Operand::Punctuation("|"), second] if first.int().is_none() => {
            Operand::Pair(Box::new([first.clone(), second.clone()]))
        }
        [Operand::Symbol(symbol, _), rest @ ..] => match constant_sum(rest) {
            Some(offset) => Operand::Symbol(*symbol, offset),
            None => Operand::Expression(atoms),
        },
        _ => Operand::Expression(atoms),
    }
}

fn bracketed(items: Vec<Operand<'_>>) -> Operand<'_> {
    let parts = match &items[..] {
        [Operand::Symbol(symbol, offset)] => Some((Operand::Symbol(*symbol, 0), *offset)),
        [base @ (Operand::Register(_) | Operand::Int(_))] => Some((base.clone(), 0)),
        [Operand::Expression(atoms)] => match &atoms[..] {
            [base @ Operand::Register(_), rest @ ..] => {
                constant_sum(rest).map(|offset| (base.clone(), offset))
            }
            _ => None,
        },
        _ => None,
    };
    match parts {
        Some((base, offset)) => Operand::Address(Box::new(base), offset),
        None => Operand::Indexed(items),
    }
}
