//! Parses the top level of a PTX file.

use rustc_hash::FxHashMap;

use super::lexer::{Lexer, Result, integer, quoted};
use super::{
    Directive, FuncId, Function, Header, Item, ItemKind, Linkage, MAX_TEXT_BYTES, Module, Span,
    SymbolKind, Variable, body,
};

/// The names declared at module scope so far.
pub(super) type Symbols<'a> = FxHashMap<&'a str, SymbolKind>;

/// Parses a PTX file, in time and memory linear in its size.
pub fn parse(text: &str) -> Result<Module<'_>> {
    let mut parser = Parser {
        lexer: Lexer::new(text),
        module: Module {
            text,
            address_bits: 32,
            ..Module::default()
        },
        symbols: Symbols::default(),
    };
    if text.len() > MAX_TEXT_BYTES {
        return Err(parser
            .lexer
            .error(format!("the text is over {MAX_TEXT_BYTES} bytes long")));
    }
    parser.header()?;
    while !parser.lexer.token.is_empty() {
        let start = parser.lexer.start;
        let kind = parser.item()?;
        let span = start..parser.lexer.end;
        parser.module.items.push(Item { span, kind });
    }
    parser.module.shared_size_bits = Variable::shared_size_bits(&parser.module.variables);
    Ok(parser.module)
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

struct Parser<'a> {
    lexer: Lexer<'a>,
    module: Module<'a>,
    symbols: Symbols<'a>,
}

impl<'a> Parser<'a> {
    fn header(&mut self) -> Result<()> {
        let Self { lexer, module, .. } = self;
        lexer.expect(".version")?;
        module.version = lexer.version()?;
        lexer.expect(".target")?;
        loop {
            match lexer.word()? {
                "debug" => module.debug = true,
                name if name.starts_with("sm_") || name.starts_with("compute_") => {
                    module.target = name
                }
                _ => {}
            }
            // Of several `.target` directives, ptxas takes the last architecture.
            if !lexer.eat(",") && !lexer.eat(".target") {
                break;
            }
        }
        if lexer.eat(".address_size") {
            module.address_bits = lexer.number()?;
        }
        module.header_end = lexer.end;
        Ok(())
    }

    fn item(&mut self) -> Result<ItemKind<'a>> {
        let lexer = &mut self.lexer;
        let start = lexer.start;
        let linkage = lexer.linkage();
        if lexer.state_space().is_some() {
            let first = self.module.variables.len();
            lexer.variables(linkage, &mut self.module.variables)?;
            for (index, variable) in self.module.variables.iter().enumerate().skip(first) {
                self.symbols
                    .insert(variable.name, SymbolKind::Module(index));
            }
            return Ok(ItemKind::Variables(first..self.module.variables.len()));
        }
        match lexer.token {
            ".entry" | ".func" => self.function(start, linkage).map(ItemKind::Function),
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
                    if let Some(SymbolKind::Function(id)) = self.symbols.get(lexer.bump()) {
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

    fn function(&mut self, start: usize, linkage: Linkage) -> Result<FuncId> {
        let is_kernel = self.lexer.bump() == ".entry";
        if self.lexer.eat(".attribute") {
            self.lexer.skip_attribute()?;
        }
        let (returns, _) = self.parameters()?;
        let name_start = self.lexer.start;
        let name = self.lexer.word()?;
        let name_span = name_start..self.lexer.end;
        let (params, params_span) = self.parameters()?;
        let directives = self.directives()?;
        let mut function = Function {
            name,
            is_kernel,
            linkage,
            returns,
            params,
            directives,
            ..Function::default()
        };

        let fresh = FuncId::new(self.module.functions.len());
        let SymbolKind::Function(id) = *self
            .symbols
            .entry(name)
            .or_insert(SymbolKind::Function(fresh))
        else {
            return Err(self
                .lexer
                .error(format!("{} is already a variable", quoted(name))));
        };
        if self.lexer.token == "{" {
            function.body = Some(body::parse(&mut self.lexer, &self.symbols, &mut function)?);
        } else {
            self.lexer.eat(";");
        }
        function.header = Header {
            span: start..self.lexer.end,
            name: name_span,
            params: params_span,
        };

        match self.module.functions.get_mut(id.index()) {
            None => self.module.functions.push(function),
            Some(known) if function.body.is_none() => known.prototypes.push(function.header),
            Some(known) if known.body.is_none() => {
                let declared = std::mem::replace(known, function);
                known.prototypes = declared.prototypes;
                known.prototypes.push(declared.header);
            }
            Some(_) => {
                return Err(self
                    .lexer
                    .error(format!("{} is defined twice", quoted(name))));
            }
        }
        Ok(id)
    }

    fn parameters(&mut self) -> Result<(Vec<Variable<'a>>, Option<Span>)> {
        let lexer = &mut self.lexer;
        let mut params = Vec::new();
        if !lexer.eat("(") {
            return Ok((params, None));
        }
        let start = lexer.end;
        while lexer.token != ")" {
            if !params.is_empty() {
                lexer.expect(",")?;
            }
            let prefix = lexer.prefix()?;
            params.push(lexer.declarator(&prefix, Linkage::Internal)?);
        }
        let span = start..lexer.end;
        lexer.bump();
        Ok((params, Some(span)))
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
