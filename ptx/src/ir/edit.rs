//! Changes a module. New code is quoted as PTX, and parsed in the scope where it goes.
//!
//! A body is never changed in place. It is built again from its old statements and the new ones, so
//! its tables stay in order and each name means what it would in the printed text.

use bumpalo::Bump;
use rustc_hash::FxHashMap;

use super::body::BodyParser;
use super::lexer::{Lexer, Result};
use super::{
    Body, FuncId, Function, InstId, Instruction, Item, ItemKind, Linkage, Module, Statement,
    SymbolKind, Variable, module,
};

/// A module, with room for the text that is added to it.
pub struct Editor<'a> {
    /// The module as it is now.
    pub module: Module<'a>,
    strings: &'a Bump,
}

/// Builds one body, statement by statement.
pub struct Builder<'b, 'a> {
    parser: BodyParser<'b, 'a>,
    strings: &'a Bump,
}

/// A place between the statements of a body.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum At {
    /// Before all others.
    Start,
    /// Just before an instruction, and so behind its labels.
    Before(InstId),
    /// Just behind an instruction.
    After(InstId),
    /// Just before this one of [`Body::statements`].
    BeforeStatement(usize),
    /// Just behind it.
    AfterStatement(usize),
    /// Behind all others.
    End,
}

/// Changes to one body. Code for the same place goes there in the order in which it was given.
#[derive(Debug, Default)]
pub struct Edits<'a> {
    inserted: FxHashMap<At, String>,
    /// `None` takes an instruction out.
    replaced: FxHashMap<InstId, Option<Instruction<'a>>>,
    removed: Vec<usize>,
}

impl<'a> Edits<'a> {
    /// The code that goes to a place, to append to.
    pub fn at(&mut self, place: At) -> &mut String {
        self.inserted.entry(place).or_default()
    }

    /// Takes an instruction out, and gives the code in its place.
    pub fn replace(&mut self, inst: InstId) -> &mut String {
        self.replaced.insert(inst, None);
        self.at(At::Before(inst))
    }

    /// Gives an instruction another form. An [`super::Operand::Special`] in it may name anything.
    pub fn set(&mut self, inst: InstId, instruction: Instruction<'a>) {
        self.replaced.insert(inst, Some(instruction));
    }

    /// Takes out this one of [`Body::statements`], which is no instruction.
    pub fn remove_statement(&mut self, index: usize) {
        self.removed.push(index);
    }

    /// Whether they change nothing.
    pub fn is_empty(&self) -> bool {
        self.inserted.values().all(String::is_empty)
            && self.replaced.is_empty()
            && self.removed.is_empty()
    }

    /// Gives `builder` the statements of `body`, as they become.
    pub fn apply(&self, body: &Body<'a>, builder: &mut Builder<'_, 'a>) -> Result<()> {
        let insert = |builder: &mut Builder<'_, 'a>, place| {
            (self.inserted.get(&place)).map_or(Ok(()), |code| builder.quote(code))
        };
        insert(builder, At::Start)?;
        for (index, statement) in body.statements.iter().enumerate() {
            insert(builder, At::BeforeStatement(index))?;
            if let &Statement::Instruction(inst) = statement {
                insert(builder, At::Before(inst))?;
                let now = self
                    .replaced
                    .get(&inst)
                    .map_or(Some(&body[inst]), Option::as_ref);
                now.map(|now| builder.instruction(body, now)).transpose()?;
                insert(builder, At::After(inst))?;
            } else if !self.removed.contains(&index) {
                builder.copy(body, statement)?;
            }
            insert(builder, At::AfterStatement(index))?;
        }
        insert(builder, At::End)
    }
}

impl<'a> Builder<'_, 'a> {
    /// Appends statements that are given as PTX.
    pub fn quote(&mut self, code: &str) -> Result<()> {
        self.parser.statements(self.strings.alloc_str(code))
    }

    /// Appends a statement of `body`. Its names are looked up anew.
    pub fn copy(&mut self, body: &Body<'a>, statement: &Statement<'a>) -> Result<()> {
        self.parser.copy(body, statement)
    }

    /// Appends an instruction whose registers and labels are those of `body`.
    pub fn instruction(&mut self, body: &Body<'a>, instruction: &Instruction<'a>) -> Result<()> {
        self.parser.copy_instruction(body, instruction)
    }
}

impl<'a> Editor<'a> {
    /// Starts to change `module`.
    pub fn new(module: Module<'a>, strings: &'a Bump) -> Self {
        Self { module, strings }
    }

    /// A copy of `text` that lives as long as the module.
    pub fn keep(&self, text: &str) -> &'a str {
        self.strings.alloc_str(text)
    }

    /// A parameter, from its declaration.
    pub fn parameter(&self, declaration: &str) -> Result<Variable<'a>> {
        let mut lexer = Lexer::new(self.keep(declaration));
        let prefix = lexer.prefix()?;
        lexer.declarator(&prefix, Linkage::Internal)
    }

    /// Gives `signature` the body that `fill` builds.
    pub fn build(
        &self,
        mut signature: Function<'a>,
        fill: impl FnOnce(&mut Builder<'_, 'a>) -> Result<()>,
    ) -> Result<Function<'a>> {
        let mut builder = Builder {
            parser: BodyParser::new(Lexer::new(""), &self.module.symbols, &mut signature),
            strings: self.strings,
        };
        fill(&mut builder)?;
        signature.body = Some(builder.parser.finish()?);
        Ok(signature)
    }

    /// Applies the edits that `plan` makes for the function `id`, if that has a body.
    pub fn edit(
        &mut self,
        id: FuncId,
        plan: impl FnOnce(&Self, &Function<'a>, &Body<'a>, &mut Edits<'a>),
    ) -> Result<()> {
        let (function, mut edits) = (&self.module.functions[id.index()], Edits::default());
        let Some(body) = &function.body else {
            return Ok(());
        };
        plan(self, function, body, &mut edits);
        if !edits.is_empty() {
            let edited = self.build(function.signature(), |builder| edits.apply(body, builder))?;
            self.module.functions[id.index()] = edited;
        }
        Ok(())
    }

    /// Does that for each function.
    pub fn edit_all(
        &mut self,
        mut plan: impl FnMut(&Self, &Function<'a>, &Body<'a>, &mut Edits<'a>),
    ) -> Result<()> {
        self.module
            .ids()
            .try_for_each(|id| self.edit(id, &mut plan))
    }

    /// Puts declarations and functions, given as PTX, before this one of [`Module::items`].
    pub fn insert(&mut self, position: usize, code: &str) -> Result<()> {
        let rest = self.module.items.split_off(position);
        module::append(self.keep(code), &mut self.module)?;
        self.module.items.extend(rest);
        Ok(())
    }

    /// Puts a new `function` right behind the definition of `neighbour`.
    pub fn add_function(&mut self, neighbour: FuncId, function: Function<'a>) -> FuncId {
        let module = &mut self.module;
        let id = module.declare(function.name);
        module.functions[id.index()] = function;
        let item = Item {
            text: "",
            kind: ItemKind::Definition(id),
        };
        module.items.insert(module.position(neighbour) + 1, item);
        id
    }

    /// Declares a function of this `signature` right before the definition of `user`.
    pub fn add_prototype(&mut self, user: FuncId, signature: Function<'a>) {
        let module = &mut self.module;
        let id = module.declare(signature.name);
        let item = Item {
            text: "",
            kind: ItemKind::Prototype(id, Box::new(signature)),
        };
        module.items.insert(module.position(user), item);
    }

    /// Takes the prototypes of the function `id` out.
    pub fn remove_prototypes(&mut self, id: FuncId) {
        let is_one =
            |item: &Item<'_>| matches!(item.kind, ItemKind::Prototype(own, _) if own == id);
        self.module.items.retain(|item| !is_one(item));
    }
}

impl<'a> Module<'a> {
    /// The function of this name, which is made if there is none.
    fn declare(&mut self, name: &'a str) -> FuncId {
        if let Some(&SymbolKind::Function(id)) = self.symbols.get(name) {
            return id;
        }
        let id = FuncId::new(self.functions.len());
        self.symbols.insert(name, SymbolKind::Function(id));
        self.functions.push(Function {
            name,
            ..Function::default()
        });
        id
    }

    /// Where among the items the function `id` is defined.
    fn position(&self, id: FuncId) -> usize {
        let defines = |item: &Item<'_>| matches!(item.kind, ItemKind::Definition(own) if own == id);
        (self.items.iter().position(defines)).expect("the function has a definition")
    }
}
