//! Parses a function's body and resolves its names through nested scopes.

use rustc_hash::FxHashMap;

use super::lexer::{Lexer, Result, integer, quoted};
use super::{
    Body, Function, Guard, InstId, Instruction, Label, LabelId, LabelKind, Linkage, LocId,
    Location, MAX_NESTING, Operand, RegId, Register, StateSpace, Statement, Symbol, SymbolKind,
};

/// The names declared at module scope so far.
type Symbols<'a> = FxHashMap<&'a str, SymbolKind>;

/// What one pair of braces declares.
#[derive(Default)]
struct Scope<'a> {
    parent: Option<usize>,
    depth: usize,
    /// Registers get an id at first use, so that a declaration of a billion costs nothing.
    registers: FxHashMap<&'a str, RegId>,
    /// Declarations such as `%r<9>`, by their stem.
    numbered: FxHashMap<&'a str, (u64, Register<'a>)>,
    variables: FxHashMap<&'a str, SymbolKind>,
    labels: FxHashMap<&'a str, LabelId>,
}

pub(super) struct BodyParser<'p, 'a> {
    pub lexer: Lexer<'a>,
    symbols: &'p Symbols<'a>,
    body: Body<'a>,
    scopes: Vec<Scope<'a>>,
    scope: usize,
    location: Option<LocId>,
    /// [`Instruction::used_bytes`] of the next instruction.
    used_bytes: u32,
    /// The latest `.loc` of each file, line and column, which `inlined_at` refers to.
    positions: FxHashMap<[u32; 3], LocId>,
    /// Branches, calls and tables with their scopes. Their labels may be declared later.
    jumps: Vec<(InstId, usize)>,
    tables: Vec<(LabelId, Vec<Targets<'a>>, usize)>,
}

/// A label, or with a count the labels that have it as their stem: `L<2>` is `L0, L1`.
type Targets<'a> = (&'a str, Option<u32>);

/// Parses from the opening brace to the closing one.
pub(super) fn parse<'a>(
    lexer: &mut Lexer<'a>,
    symbols: &Symbols<'a>,
    function: &mut Function<'a>,
) -> Result<Body<'a>> {
    let start = lexer.start;
    lexer.expect("{")?;
    let mut parser = BodyParser::new(lexer.clone(), symbols, function);
    while parser.scope != 0 || !parser.lexer.eat("}") {
        parser.statement()?;
    }
    let text = parser.lexer.since(start);
    parser.resolve_labels(text.len())?;
    *lexer = parser.lexer;
    Ok(Body {
        text: Some(text),
        ..parser.body
    })
}

impl<'p, 'a> BodyParser<'p, 'a> {
    /// Starts a body for `function`, whose parameters are its first names.
    pub fn new(lexer: Lexer<'a>, symbols: &'p Symbols<'a>, function: &mut Function<'a>) -> Self {
        let mut parser = Self {
            lexer,
            symbols,
            body: Body::default(),
            scopes: vec![Scope::default()],
            scope: 0,
            location: None,
            used_bytes: u32::MAX,
            positions: FxHashMap::default(),
            jumps: Vec::new(),
            tables: Vec::new(),
        };
        let returns = (0..).map(SymbolKind::Return).zip(&mut function.returns);
        let params = (0..).map(SymbolKind::Param).zip(&mut function.params);
        for (kind, variable) in returns.chain(params) {
            match variable.ty {
                Some(ty) if variable.space == StateSpace::Reg => {
                    let register = Register {
                        name: variable.name,
                        ty,
                        type_text: "",
                        lanes: 1,
                        nested: false,
                    };
                    variable.register = Some(parser.add_register(0, register));
                }
                _ => drop(parser.scopes[0].variables.insert(variable.name, kind)),
            }
        }
        parser
    }

    /// Appends all statements of `text`.
    pub fn statements(&mut self, text: &'a str) -> Result<()> {
        self.lexer = Lexer::new(text);
        while !self.lexer.token.is_empty() {
            self.statement()?;
        }
        Ok(())
    }

    /// Ends a body that was put together from pieces.
    pub fn finish(mut self) -> Result<Body<'a>> {
        if self.scope != 0 {
            return Err(self.lexer.expected("`}`"));
        }
        self.resolve_labels(usize::MAX)?;
        Ok(self.body)
    }

    /// Appends a statement of another `body`.
    pub fn copy(&mut self, body: &Body<'a>, statement: &Statement<'a>) -> Result<()> {
        match *statement {
            Statement::Instruction(id) => self.copy_instruction(body, &body[id]),
            Statement::Label(id) => {
                let kind = match &body[id].kind {
                    LabelKind::BranchTargets(targets) => {
                        self.add_table(targets.iter().map(|&to| (body[to].name, None)).collect())
                    }
                    LabelKind::Code(_) => self.here(),
                    kind @ LabelKind::Call(_) => kind.clone(),
                };
                let label = self.add_label(body[id].name, kind);
                self.body.statements.push(label);
                Ok(())
            }
            Statement::Open => self.statements("{"),
            Statement::Close => self.statements("}"),
            Statement::Location(id) => self.statements(body[id].text),
            Statement::Registers(text)
            | Statement::Variables(text, _)
            | Statement::Directive(text) => self.statements(text),
        }
    }

    /// Appends an instruction whose registers and labels are those of another `body`.
    pub fn copy_instruction(&mut self, body: &Body<'a>, old: &Instruction<'a>) -> Result<()> {
        let guard = old
            .guard
            .map(|guard| self.guard(body[guard.register].name, guard.negated));
        let instruction = Instruction {
            guard: guard.transpose()?,
            operands: self.copy_operands(body, &old.operands)?,
            location: self.location,
            ..*old
        };
        let statement = self.add_instruction(instruction);
        self.body.statements.push(statement);
        Ok(())
    }

    /// The register that `name` means here.
    pub fn register(&mut self, name: &'a str) -> Result<RegId> {
        let register = self.resolve(name).register();
        register.ok_or_else(|| {
            self.lexer
                .error(format!("{} is not a register", quoted(name)))
        })
    }

    fn guard(&mut self, name: &'a str, negated: bool) -> Result<Guard> {
        let register = self.register(name)?;
        Ok(Guard { register, negated })
    }

    fn statement(&mut self) -> Result<()> {
        let start = self.lexer.start;
        let linkage = self.lexer.linkage();
        let statement = match self.lexer.token {
            "{" => {
                let depth = self.scopes[self.scope].depth + 1;
                if depth > MAX_NESTING {
                    return Err(self
                        .lexer
                        .error(format!("scopes nest more than {MAX_NESTING} deep")));
                }
                self.lexer.bump();
                self.scopes.push(Scope {
                    parent: Some(self.scope),
                    depth,
                    ..Scope::default()
                });
                self.scope = self.scopes.len() - 1;
                Statement::Open
            }
            "}" => {
                self.lexer.bump();
                self.scope = self.scopes[self.scope].parent.unwrap_or(0);
                Statement::Close
            }
            ";" => {
                self.lexer.bump();
                return Ok(());
            }
            ".reg" => {
                self.registers()?;
                Statement::Registers(self.lexer.since(start))
            }
            ".loc" => self.location()?,
            ".pragma" => return self.pragmas(),
            _ if self.lexer.state_space().is_some() => self.variables(start, linkage)?,
            token if token.starts_with('.') => {
                self.lexer.skip_past(";")?;
                Statement::Directive(self.lexer.since(start))
            }
            _ => self.label_or_instruction()?,
        };
        self.body.statements.push(statement);
        Ok(())
    }

    /// Takes a `.pragma`. It becomes a statement only if it still holds in rewritten code.
    fn pragmas(&mut self) -> Result<()> {
        let start = self.lexer.start;
        let mut holds = true;
        while !matches!(self.lexer.token, "" | ";") {
            let text = self.lexer.bump().trim_matches('"');
            if let Some(mask) = text.strip_prefix("used_bytes_mask") {
                // Its load may move, and it would then apply to another.
                holds = false;
                let mask = integer(mask.trim()).and_then(|mask| u32::try_from(mask).ok());
                self.used_bytes = mask.filter(|&mask| mask != 0).unwrap_or(u32::MAX);
            }
            // ptxas refuses this one in a kernel that makes calls, as cold paths do.
            holds &= text != "enable_smem_spilling";
        }
        self.lexer.expect(";")?;
        let statement = Statement::Directive(self.lexer.since(start));
        self.body.statements.extend(holds.then_some(statement));
        Ok(())
    }

    fn variables(&mut self, start: usize, linkage: Linkage) -> Result<Statement<'a>> {
        let first = self.body.variables.len();
        self.lexer.variables(linkage, &mut self.body.variables)?;
        let indexes = first..self.body.variables.len();
        for index in indexes.clone() {
            self.body.variables[index].nested = self.scope != 0;
            let name = self.body.variables[index].name;
            self.scopes[self.scope]
                .variables
                .insert(name, SymbolKind::Body(index));
        }
        Ok(Statement::Variables(self.lexer.since(start), indexes))
    }

    fn registers(&mut self) -> Result<()> {
        let prefix = self.lexer.prefix()?;
        let ty = prefix
            .ty
            .ok_or_else(|| self.lexer.expected("a register type"))?;
        loop {
            let name = self.lexer.word()?;
            let register = Register {
                name,
                ty,
                type_text: prefix.type_text,
                lanes: prefix.lanes,
                nested: self.scope != 0,
            };
            if self.lexer.eat("<") {
                let count = self.lexer.number()?;
                self.lexer.expect(">")?;
                self.scopes[self.scope]
                    .numbered
                    .insert(name, (count, register));
            } else {
                self.add_register(self.scope, register);
            }
            if !self.lexer.eat(",") {
                return self.lexer.expect(";");
            }
        }
    }

    fn add_register(&mut self, scope: usize, register: Register<'a>) -> RegId {
        let id = RegId::new(self.body.registers.len());
        self.scopes[scope].registers.insert(register.name, id);
        self.body.registers.push(register);
        id
    }

    fn location(&mut self) -> Result<Statement<'a>> {
        let lexer = &mut self.lexer;
        let start = lexer.start;
        lexer.bump();
        let position = [lexer.number()?, lexer.number()?, lexer.number()?];
        let mut inlined_at = None;
        while lexer.eat(",") {
            if lexer.eat("inlined_at") {
                let call = [lexer.number()?, lexer.number()?, lexer.number()?];
                inlined_at = Some(*self.positions.entry(call).or_insert_with(|| {
                    self.body.locations.push(Location {
                        file: call[0],
                        line: call[1],
                        inlined_at: None,
                        text: "",
                    });
                    LocId::new(self.body.locations.len() - 1)
                }));
            } else {
                lexer.expect("function_name")?;
                lexer.bump();
                if lexer.eat("+") {
                    lexer.bump();
                }
            }
        }
        let id = LocId::new(self.body.locations.len());
        self.body.locations.push(Location {
            file: position[0],
            line: position[1],
            inlined_at,
            text: lexer.since(start),
        });
        self.positions.insert(position, id);
        self.location = Some(id);
        Ok(Statement::Location(id))
    }

    fn label_or_instruction(&mut self) -> Result<Statement<'a>> {
        let mut guard = None;
        if self.lexer.eat("@") {
            let negated = self.lexer.eat("!");
            let name = self.lexer.word()?;
            guard = Some(self.guard(name, negated)?);
        }
        let start = self.lexer.start;
        let first = self.lexer.word()?;
        if guard.is_none() && self.lexer.eat(":") {
            return self.label(first);
        }
        let mut mnemonic = first;
        if self.lexer.token.starts_with('.') {
            // ptxas allows blanks between modifiers.
            while self.lexer.token.starts_with('.') {
                self.lexer.bump();
            }
            mnemonic = self.lexer.since(start);
        }
        let opcode = first.split('.').next().unwrap_or(first);
        let operands = self.operands(";", 0)?;
        let used_bytes = std::mem::replace(&mut self.used_bytes, u32::MAX);
        Ok(self.add_instruction(Instruction {
            guard,
            mnemonic,
            opcode,
            operands,
            location: self.location,
            used_bytes,
        }))
    }

    fn add_instruction(&mut self, instruction: Instruction<'a>) -> Statement<'a> {
        let id = InstId::new(self.body.instructions.len());
        if matches!(instruction.opcode, "bra" | "brx" | "call") {
            self.jumps.push((id, self.scope));
        }
        self.body.instructions.push(instruction);
        Statement::Instruction(id)
    }

    fn label(&mut self, name: &'a str) -> Result<Statement<'a>> {
        let start = self.lexer.start;
        let kind = match self.lexer.token {
            ".callprototype" | ".calltargets" => {
                self.lexer.skip_past(";")?;
                LabelKind::Call(self.lexer.since(start))
            }
            ".branchtargets" => {
                self.lexer.bump();
                let mut names = vec![self.targets()?];
                while self.lexer.eat(",") {
                    names.push(self.targets()?);
                }
                self.lexer.expect(";")?;
                self.add_table(names)
            }
            _ => self.here(),
        };
        Ok(self.add_label(name, kind))
    }

    /// The place before the next instruction.
    fn here(&self) -> LabelKind<'a> {
        LabelKind::Code(InstId::new(self.body.instructions.len()))
    }

    /// Notes the targets of the next label, which are filled in at the end.
    fn add_table(&mut self, names: Vec<Targets<'a>>) -> LabelKind<'a> {
        let id = LabelId::new(self.body.labels.len());
        self.tables.push((id, names, self.scope));
        LabelKind::BranchTargets(Vec::new())
    }

    fn add_label(&mut self, name: &'a str, kind: LabelKind<'a>) -> Statement<'a> {
        let id = LabelId::new(self.body.labels.len());
        self.scopes[self.scope].labels.insert(name, id);
        self.body.labels.push(Label {
            name,
            kind,
            nested: self.scope != 0,
        });
        Statement::Label(id)
    }

    fn targets(&mut self) -> Result<Targets<'a>> {
        let name = self.lexer.word()?;
        if !self.lexer.eat("<") {
            return Ok((name, None));
        }
        let count = self.lexer.number()?;
        self.lexer.expect(">")?;
        Ok((name, Some(count)))
    }

    /// What `name` means here, unless it is a label.
    pub fn resolve(&mut self, name: &'a str) -> Operand<'a> {
        if let Some((stem, _)) = name.split_once('.') {
            return match self.resolve(stem) {
                Operand::Register(register) => Operand::Part(register, &name[stem.len()..]),
                _ => Operand::Special(name),
            };
        }
        let mut next = Some(self.scope);
        while let Some(index) = next {
            let scope = &self.scopes[index];
            if let Some(&register) = scope.registers.get(name) {
                return Operand::Register(register);
            }
            if let Some(&kind) = scope.variables.get(name) {
                return Operand::Symbol(Symbol { name, kind }, 0);
            }
            if let Some(declared) = scope.numbered_register(name) {
                let register = Register {
                    name,
                    ..declared.clone()
                };
                return Operand::Register(self.add_register(index, register));
            }
            next = scope.parent;
        }
        match self.symbols.get(name) {
            Some(&kind) => Operand::Symbol(Symbol { name, kind }, 0),
            None if name == "_" => Operand::Sink,
            None if name == "WARP_SZ" => Operand::Int(32),
            None if name.starts_with('%') => Operand::Special(name),
            None => Operand::Symbol(
                Symbol {
                    name,
                    kind: SymbolKind::Unknown,
                },
                0,
            ),
        }
    }

    /// Counts must not make the tables of branch targets outgrow `room`.
    fn resolve_labels(&mut self, mut room: usize) -> Result<()> {
        let Self {
            scopes,
            body,
            lexer,
            ..
        } = self;
        let find = |name: &str, scope: usize| {
            std::iter::successors(Some(&scopes[scope]), |scope| {
                scope.parent.map(|parent| &scopes[parent])
            })
            .find_map(|scope| scope.labels.get(name).copied())
        };
        let missing =
            |name: &str| lexer.error(format!("the function above has no label {}", quoted(name)));
        for (id, names, scope) in &self.tables {
            let mut targets = Vec::new();
            for &(stem, count) in names {
                for number in 0..count.unwrap_or(1) {
                    let name = count.map_or(stem.to_owned(), |_| format!("{stem}{number}"));
                    targets.push(find(&name, *scope).ok_or_else(|| missing(&name))?);
                    room = room.checked_sub(1).ok_or_else(|| {
                        lexer.error("the function above has too many branch targets".to_owned())
                    })?;
                }
            }
            body.labels[id.index()].kind = LabelKind::BranchTargets(targets);
        }
        for &(id, scope) in &self.jumps {
            let instruction = &mut body.instructions[id.index()];
            let Some(last) = instruction.operands.last_mut() else {
                return Err(
                    lexer.error("the function above has a jump without a target".to_owned())
                );
            };
            if let Operand::Symbol(Symbol { name, .. }, _) | Operand::Special(name) = *last {
                match find(name, scope) {
                    Some(label) => *last = Operand::Label(label),
                    None if instruction.opcode == "call" => {}
                    None => return Err(missing(name)),
                }
            }
        }
        Ok(())
    }
}

impl<'a> Scope<'a> {
    fn numbered_register(&self, name: &str) -> Option<&Register<'a>> {
        let digits = name
            .bytes()
            .rev()
            .take_while(u8::is_ascii_digit)
            .count()
            .min(20);
        (name.len() - digits..name.len()).find_map(|split| {
            let (count, register) = self.numbered.get(&name[..split])?;
            (name[split..].parse::<u64>().ok()? < *count).then_some(register)
        })
    }
}
