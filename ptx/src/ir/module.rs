//! Parses the top level of a PTX file.

use super::lexer::{Lexer, Result, integer, quoted};
use super::{
    Directive, FuncId, Function, Item, ItemKind, Linkage, MAX_TEXT_BYTES, Module, Span, SymbolKind,
    Variable, body,
};

/// Parses a PTX file, in time and memory linear in its size.
pub fn parse(text: &str) -> Result<Module<'_>> {
    let mut module = Module {
        text,
        address_bits: 32,
        ..Module::default()
    };
    let mut parser = Parser {
        lexer: Lexer::new(text),
        module: &mut module,
    };
    if text.len() > MAX_TEXT_BYTES {
        return Err(parser
            .lexer
            .error(format!("the text is over {MAX_TEXT_BYTES} bytes long")));
    }
    parser.header()?;
    parser.items()?;
    Ok(module)
}

/// Adds the items of `text` to those of `module`.
pub(super) fn append<'a>(text: &'a str, module: &mut Module<'a>) -> Result<()> {
    let lexer = Lexer::new(text);
    Parser { lexer, module }.items()
}

/// The `.version` that a text starts with, and where its number lies.
pub fn version(text: &str) -> Option<((u32, u32), Span)> {
    let mut lexer = Lexer::new(text);
    lexer.expect(".version").ok()?;
    let start = lexer.start;
    Some((lexer.version().ok()?, start..lexer.end))
}

impl Lexer<'_> {
    fn version(&mut self) -> Result<(u32, u32)> {
        let parts = self.token.split_once('.');
        let version =
            parts.and_then(|(major, minor)| Some((major.parse().ok()?, minor.parse().ok()?)));
        let version = version.ok_or_else(|| self.expected("a version"))?;
        self.bump();
        Ok(version)
    }
}

struct Parser<'p, 'a> {
    lexer: Lexer<'a>,
    module: &'p mut Module<'a>,
}

impl<'a> Parser<'_, 'a> {
    fn items(&mut self) -> Result<()> {
        while !self.lexer.token.is_empty() {
            let start = self.lexer.start;
            let kind = self.item()?;
            let text = self.lexer.since(start);
            self.module.items.push(Item { text, kind });
        }
        self.module.shared_size_bits = Variable::shared_size_bits(&self.module.variables);
        Ok(())
    }

    fn header(&mut self) -> Result<()> {
        let Self { lexer, module, .. } = self;
        lexer.expect(".version")?;
        module.version = lexer.version()?;
        lexer.expect(".target")?;
        loop {
            match lexer.word()? {
                name if name.starts_with("sm_") || name.starts_with("compute_") => {
                    module.target = name
                }
                option => module.target_options.push(option),
            }
            // Of several `.target` directives, ptxas takes the last architecture.
            if !lexer.eat(",") && !lexer.eat(".target") {
                break;
            }
        }
        if lexer.eat(".address_size") {
            module.address_bits = lexer.number()?;
        }
        module.debug = module.target_options.contains(&"debug");
        module.header_end = lexer.end;
        Ok(())
    }

    fn item(&mut self) -> Result<ItemKind<'a>> {
        let lexer = &mut self.lexer;
        let linkage = lexer.linkage();
        if lexer.state_space().is_some() {
            let first = self.module.variables.len();
            lexer.variables(linkage, &mut self.module.variables)?;
            for (index, variable) in self.module.variables.iter().enumerate().skip(first) {
                self.module
                    .symbols
                    .insert(variable.name, SymbolKind::Module(index));
            }
            return Ok(ItemKind::Variables(first..self.module.variables.len()));
        }
        match lexer.token {
            ".entry" | ".func" => self.function(linkage),
            ".file" => {
                lexer.bump();
                let number = lexer.number()?;
                self.module
                    .files
                    .insert(number, lexer.bump().trim_matches('"'));
                while lexer.eat(",") {
                    lexer.bump();
                }
                Ok(ItemKind::Directive)
            }
            ".section" => {
                lexer.bump();
                let name = lexer.token;
                lexer.skip_past("}").map(|()| ItemKind::Section(name))
            }
            ".alias" => {
                while !lexer.token.is_empty() && lexer.token != ";" {
                    if let Some(SymbolKind::Function(id)) = self.module.symbols.get(lexer.bump()) {
                        self.module.aliased.push(*id);
                    }
                }
                lexer.expect(";").map(|()| ItemKind::Alias)
            }
            ".pragma" | ";" => lexer.skip_past(";").map(|()| ItemKind::Directive),
            // Not every directive ends in a semicolon, so skipping an unknown one could hide code.
            _ => Err(lexer.expected("a declaration")),
        }
    }

    fn function(&mut self, linkage: Linkage) -> Result<ItemKind<'a>> {
        let is_kernel = self.lexer.bump() == ".entry";
        let start = self.lexer.start;
        if self.lexer.eat(".attribute") {
            self.lexer.skip_attribute()?;
        }
        let attribute = self.lexer.since(start);
        let returns = self.parameters()?;
        let name = self.lexer.word()?;
        let params = self.parameters()?;
        let directives = self.directives()?;
        let mut function = Function {
            name,
            is_kernel,
            linkage,
            attribute,
            returns,
            params,
            directives,
            body: None,
        };

        let fresh = FuncId::new(self.module.functions.len());
        let SymbolKind::Function(id) = *self
            .module
            .symbols
            .entry(name)
            .or_insert(SymbolKind::Function(fresh))
        else {
            return Err(self
                .lexer
                .error(format!("{} is already a variable", quoted(name))));
        };
        let kind = if self.lexer.token == "{" {
            function.body = Some(body::parse(
                &mut self.lexer,
                &self.module.symbols,
                &mut function,
            )?);
            ItemKind::Definition(id)
        } else {
            self.lexer.eat(";");
            ItemKind::Prototype(id, Box::new(function.clone()))
        };
        match self.module.functions.get_mut(id.index()) {
            None => self.module.functions.push(function),
            Some(_) if function.body.is_none() => {}
            Some(known) if known.body.is_none() => *known = function,
            Some(_) => {
                return Err(self
                    .lexer
                    .error(format!("{} is defined twice", quoted(name))));
            }
        }
        Ok(kind)
    }

    fn parameters(&mut self) -> Result<Vec<Variable<'a>>> {
        let lexer = &mut self.lexer;
        let mut params = Vec::new();
        if !lexer.eat("(") {
            return Ok(params);
        }
        while lexer.token != ")" {
            if !params.is_empty() {
                lexer.expect(",")?;
            }
            let prefix = lexer.prefix()?;
            params.push(lexer.declarator(&prefix, Linkage::Internal)?);
        }
        lexer.bump();
        Ok(params)
    }

    fn directives(&mut self) -> Result<Vec<Directive<'a>>> {
        // A prototype need not end in a semicolon, so the next item may follow at once.
        const ITEMS: [&str; 9] = [
            "visible", "extern", "weak", "common", "entry", "func", "file", "section", "alias",
        ];
        let lexer = &mut self.lexer;
        let mut directives = Vec::new();
        while let Some(name) = lexer.token.strip_prefix('.') {
            if ITEMS.contains(&name) || lexer.state_space().is_some() {
                break;
            }
            let start = lexer.start;
            lexer.bump();
            if name == "pragma" {
                lexer.skip_past(";")?;
            }
            let mut values = Vec::new();
            while let Some(value) = integer(lexer.token) {
                values.push(value);
                lexer.bump();
                lexer.eat(",");
            }
            directives.push(Directive {
                name,
                values,
                text: lexer.since(start),
            });
        }
        Ok(directives)
    }
}
