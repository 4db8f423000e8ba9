//! Prints a module as PTX. A body that was not edited is copied from the text byte for byte.

use std::fmt::{Display, Formatter, Result};

use super::{Body, Function, ItemKind, Linkage, Module, Names, Statement, Variable};

impl Display for Module<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        let (major, minor) = self.version;
        let targets = [self.target]
            .into_iter()
            .chain(self.target_options.iter().copied());
        writeln!(f, ".version {major}.{minor}")?;
        writeln!(f, ".target {}", Vec::from_iter(targets).join(", "))?;
        writeln!(f, ".address_size {}\n", self.address_bits)?;
        for item in &self.items {
            match &item.kind {
                ItemKind::Variables(indexes) => {
                    for variable in &self.variables[indexes.clone()] {
                        writeln!(f, "{variable};")?;
                    }
                }
                ItemKind::Prototype(_, prototype) => writeln!(f, "{prototype}")?,
                ItemKind::Definition(id) => writeln!(f, "\n{}\n", self.functions[id.index()])?,
                ItemKind::Section(_) | ItemKind::Alias | ItemKind::Directive => {
                    writeln!(f, "{}", item.text)?
                }
            }
        }
        Ok(())
    }
}

/// With a blank behind it, if it is not empty.
impl Display for Linkage {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        f.write_str(match self {
            Self::Internal => "",
            Self::Visible => ".visible ",
            Self::Extern => ".extern ",
            Self::Weak => ".weak ",
            Self::Common => ".common ",
        })
    }
}

/// Without a semicolon.
impl Display for Variable<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(
            f,
            "{}{} {}{}",
            self.linkage, self.qualifiers, self.name, self.dimensions
        )?;
        self.initializer
            .map_or(Ok(()), |value| write!(f, " = {value}"))
    }
}

impl Display for Function<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        let list = |variables: &[Variable<'_>], separator| {
            Vec::from_iter(variables.iter().map(Variable::to_string)).join(separator)
        };
        let kind = if self.is_kernel { ".entry" } else { ".func" };
        write!(f, "{}{kind} ", self.linkage)?;
        if !self.attribute.is_empty() {
            write!(f, "{} ", self.attribute)?;
        }
        if !self.returns.is_empty() {
            write!(f, "({}) ", list(&self.returns, ", "))?;
        }
        match &self.params[..] {
            [] => write!(f, "{}()", self.name)?,
            params => write!(f, "{}(\n\t{}\n)", self.name, list(params, ",\n\t"))?,
        }
        for directive in &self.directives {
            write!(f, "\n{}", directive.text)?;
        }
        match &self.body {
            Some(body) => write!(f, "\n{body}"),
            None => f.write_str(";"),
        }
    }
}

/// With its braces.
impl Display for Body<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        if let Some(text) = self.text {
            return f.write_str(text);
        }
        let names = Names::declared(self);
        f.write_str("{\n")?;
        for statement in &self.statements {
            match *statement {
                Statement::Instruction(id) => writeln!(f, "\t{}", names.instruction(&self[id])),
                Statement::Label(id) => writeln!(f, "{}", names.label_statement(id)),
                Statement::Open => f.write_str("\t{\n"),
                Statement::Close => f.write_str("\t}\n"),
                Statement::Location(id) => writeln!(f, "\t{}", self[id].text),
                Statement::Registers(text)
                | Statement::Variables(text, _)
                | Statement::Directive(text) => {
                    writeln!(f, "\t{text}")
                }
            }?;
        }
        f.write_str("}")
    }
}
