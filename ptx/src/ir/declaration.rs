//! Parses declarations of variables and parameters.

use super::instruction::vector_lanes;
use super::lexer::{Lexer, Result};
use super::{Linkage, StateSpace, Type, Variable};

/// The directives that come before the names in a declaration.
pub(super) struct Prefix<'a> {
    pub space: StateSpace,
    pub ty: Option<Type>,
    pub lanes: u32,
    /// All of them.
    text: &'a str,
    /// Those after the state space.
    pub type_text: &'a str,
    align: Option<u64>,
    is_pointer: bool,
}

impl<'a> Lexer<'a> {
    pub fn linkage(&mut self) -> Linkage {
        let linkage = match self.token {
            ".visible" => Linkage::Visible,
            ".extern" => Linkage::Extern,
            ".weak" => Linkage::Weak,
            ".common" => Linkage::Common,
            _ => return Linkage::Internal,
        };
        self.bump();
        linkage
    }

    /// The state space that the next token names.
    pub fn state_space(&self) -> Option<StateSpace> {
        StateSpace::parse(self.token.strip_prefix('.')?)
    }

    pub fn prefix(&mut self) -> Result<Prefix<'a>> {
        let space = self
            .state_space()
            .ok_or_else(|| self.expected("a state space"))?;
        let first = self.start;
        self.bump();
        let start = self.start;
        let mut prefix = Prefix {
            space,
            ty: None,
            lanes: 1,
            text: "",
            type_text: "",
            align: None,
            is_pointer: false,
        };
        while let Some(name) = self.token.strip_prefix('.') {
            self.bump();
            match name {
                "align" => {
                    let align = self.number()?;
                    // After `.ptr`, it is the alignment of what the pointer points to.
                    if !prefix.is_pointer {
                        prefix.align = Some(align);
                    }
                }
                "ptr" => prefix.is_pointer = true,
                "attribute" => self.skip_attribute()?,
                _ => {
                    prefix.ty = Type::parse(name).or(prefix.ty);
                    prefix.lanes = vector_lanes(name).unwrap_or(prefix.lanes);
                }
            }
        }
        (prefix.text, prefix.type_text) = (self.since(first), self.since(start));
        Ok(prefix)
    }

    /// Takes the parentheses after `.attribute`.
    pub fn skip_attribute(&mut self) -> Result<()> {
        self.expect("(")?;
        self.skip_balanced(&[")"])?;
        self.expect(")")
    }

    /// Takes tokens up to one of `stops` that is outside all braces and parentheses.
    pub fn skip_balanced(&mut self, stops: &[&str]) -> Result<()> {
        let mut depth = 0_usize;
        while depth > 0 || !stops.contains(&self.token) {
            match self.token {
                "" => return Err(self.expected(&format!("`{}`", stops[0]))),
                "{" | "(" => depth += 1,
                "}" | ")" => depth = depth.saturating_sub(1),
                _ => {}
            }
            self.bump();
        }
        Ok(())
    }

    /// One name, with its dimensions.
    pub fn declarator(&mut self, prefix: &Prefix<'a>, linkage: Linkage) -> Result<Variable<'a>> {
        let name = self.word()?;
        let element = prefix.ty.map(|ty| u64::from(ty.bytes() * prefix.lanes));
        let mut size = element;
        let (is_array, brackets) = (self.token == "[", self.start);
        while self.eat("[") {
            let length: Option<u64> = if self.token == "]" {
                None
            } else {
                Some(self.number()?)
            };
            size = size
                .zip(length)
                .and_then(|(size, length)| size.checked_mul(length));
            self.expect("]")?;
        }
        Ok(Variable {
            name,
            qualifiers: prefix.text,
            dimensions: self.since(brackets),
            space: prefix.space,
            linkage,
            ty: prefix.ty,
            align: prefix.align.or(element).unwrap_or(8).max(1),
            size,
            is_array,
            is_pointer: prefix.is_pointer,
            nested: false,
            initializer: None,
            register: None,
        })
    }

    /// A whole declaration from its state space on, with the semicolon.
    pub fn variables(&mut self, linkage: Linkage, into: &mut Vec<Variable<'a>>) -> Result<()> {
        let prefix = self.prefix()?;
        loop {
            let mut variable = self.declarator(&prefix, linkage)?;
            if self.eat("=") {
                let start = self.start;
                self.skip_balanced(&[";", ","])?;
                variable.initializer = Some(self.since(start));
            }
            into.push(variable);
            if !self.eat(",") {
                return self.expect(";");
            }
        }
    }
}
