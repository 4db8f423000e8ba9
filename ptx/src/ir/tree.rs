//! Modules, functions, variables and statements.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::{Instruction, StateSpace, SymbolKind, Type};
use crate::id::index_type;
use crate::{Param, SourceLine};

index_type! {
    /// An index into [`Module::functions`].
    FuncId;
    /// An index into [`Body::instructions`].
    InstId;
    /// An index into [`Body::registers`]. Registers that shadow each other have different ids.
    RegId;
    /// An index into [`Body::labels`].
    LabelId;
    /// An index into [`Body::locations`].
    LocId;
}

/// A byte range of [`Module::text`].
pub type Span = Range<usize>;

/// A parsed PTX file.
#[derive(Clone, Debug, Default)]
pub struct Module<'a> {
    /// All of the source.
    pub text: &'a str,
    /// `.version`, as major and minor.
    pub version: (u32, u32),
    /// The architecture of `.target`, such as `sm_90a`.
    pub target: &'a str,
    /// The other words of `.target`.
    pub target_options: Vec<&'a str>,
    /// `.target` has the `debug` option, as in a `-G` build.
    pub debug: bool,
    /// `.address_size`.
    pub address_bits: u32,
    /// Where the three directives above end in the text.
    pub header_end: usize,
    /// All that follows them, in order.
    pub items: Vec<Item<'a>>,
    /// Variables at module scope.
    pub variables: Vec<Variable<'a>>,
    /// [`Variable::shared_size_bits`] of those.
    pub shared_size_bits: u64,
    /// One for each name: its definition, or else its first prototype.
    pub functions: Vec<Function<'a>>,
    /// Paths of the `.file` directives, by number.
    pub files: FxHashMap<u32, &'a str>,
    /// Functions that an `.alias` directive names, on either side.
    pub aliased: Vec<FuncId>,
    /// What each name at module scope stands for.
    pub(super) symbols: FxHashMap<&'a str, SymbolKind>,
}

impl<'a> Module<'a> {
    /// The number in the target's name: 90 for `sm_90a`.
    pub fn sm(&self) -> u32 {
        let digits = self.target.trim_matches(|c: char| !c.is_ascii_digit());
        digits.parse().unwrap_or(0)
    }

    /// The function with this name.
    pub fn function(&self, name: &str) -> Option<&Function<'a>> {
        Some(&self.functions[self.id_of(name)?.index()])
    }

    /// Its id.
    pub fn id_of(&self, name: &str) -> Option<FuncId> {
        match self.symbols.get(name)? {
            &SymbolKind::Function(id) => Some(id),
            _ => None,
        }
    }

    /// The ids of all functions.
    pub fn ids(&self) -> impl Iterator<Item = FuncId> + use<> {
        (0..self.functions.len()).map(FuncId::new)
    }

    /// The variable that a symbol inside `function` stands for.
    pub fn variable<'m>(
        &'m self,
        function: &'m Function<'a>,
        symbol: SymbolKind,
    ) -> Option<&'m Variable<'a>> {
        match symbol {
            SymbolKind::Module(index) => self.variables.get(index),
            SymbolKind::Body(index) => function.body.as_ref()?.variables.get(index),
            SymbolKind::Param(index) => function.params.get(index),
            SymbolKind::Return(index) => function.returns.get(index),
            SymbolKind::Function(_) | SymbolKind::Unknown => None,
        }
    }

    /// The source line of an instruction, then the lines that it was inlined at.
    pub fn source_lines(&self, body: &Body<'_>, instruction: InstId) -> Vec<SourceLine> {
        let at = |id: LocId| &body.locations[id.index()];
        std::iter::successors(body.place_of(instruction), |loc| loc.inlined_at.map(at))
            .take(super::MAX_NESTING)
            .filter(|loc| loc.line != 0)
            .filter_map(|loc| {
                let file = (*self.files.get(&loc.file)?).to_owned();
                Some(SourceLine {
                    file,
                    line: loc.line,
                })
            })
            .collect()
    }
}

/// One declaration or directive at module scope.
#[derive(Clone, Debug)]
pub struct Item<'a> {
    /// Its text as it was parsed. Empty if it was not.
    pub text: &'a str,
    /// What it is.
    pub kind: ItemKind<'a>,
}

/// What an [`Item`] is.
#[derive(Clone, Debug)]
pub enum ItemKind<'a> {
    /// It declares these of [`Module::variables`].
    Variables(Range<usize>),
    /// A function with its body.
    Definition(FuncId),
    /// A declaration of a function, which may differ from the definition in names and directives.
    Prototype(FuncId, Box<Function<'a>>),
    /// A `.section` of this name.
    Section(&'a str),
    /// An `.alias`.
    Alias,
    /// A `.file` or a `.pragma`.
    Directive,
}

/// Who else can see a symbol.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Linkage {
    /// Only this module.
    #[default]
    Internal,
    /// `.visible`.
    Visible,
    /// `.extern`: defined elsewhere, or dynamic shared memory.
    Extern,
    /// `.weak`: another module's definition may win.
    Weak,
    /// `.common`: the largest definition wins.
    Common,
}

/// A variable or parameter.
#[derive(Clone, Debug)]
pub struct Variable<'a> {
    /// Its name.
    pub name: &'a str,
    /// What its declaration has before the name, from the state space on.
    pub qualifiers: &'a str,
    /// The brackets behind its name.
    pub dimensions: &'a str,
    /// Where it lives.
    pub space: StateSpace,
    /// Who can see it.
    pub linkage: Linkage,
    /// Its element type; `None` for textures, surfaces and samplers.
    pub ty: Option<Type>,
    /// Its alignment, as declared or else natural.
    pub align: u64,
    /// Its size in bytes; `None` for an array of unstated length.
    pub size: Option<u64>,
    /// It is declared with brackets.
    pub is_array: bool,
    /// It is a kernel parameter with the `.ptr` attribute.
    pub is_pointer: bool,
    /// It is declared in an inner scope of a function.
    pub nested: bool,
    /// The text after `=`.
    pub initializer: Option<&'a str>,
    /// The register that stands for it in the body, if its space is [`StateSpace::Reg`].
    pub register: Option<RegId>,
}

impl Variable<'_> {
    /// The bits that are set in the size of any shared one among `variables`.
    pub fn shared_size_bits(variables: &[Self]) -> u64 {
        let shared = (variables.iter()).filter(|own| own.space == StateSpace::Shared);
        shared.fold(0, |bits, own| bits | own.size.unwrap_or(0))
    }
}

/// A kernel or device function.
#[derive(Clone, Debug, Default)]
pub struct Function<'a> {
    /// Its mangled name.
    pub name: &'a str,
    /// It is an `.entry`.
    pub is_kernel: bool,
    /// Who can see it.
    pub linkage: Linkage,
    /// Its `.attribute`, or nothing.
    pub attribute: &'a str,
    /// Its results.
    pub returns: Vec<Variable<'a>>,
    /// Its parameters.
    pub params: Vec<Variable<'a>>,
    /// What stands between the parameters and the body, such as `.maxntid`.
    pub directives: Vec<Directive<'a>>,
    /// Its code, if it is defined here.
    pub body: Option<Body<'a>>,
}

impl<'a> Function<'a> {
    /// All of it but its body.
    pub fn signature(&self) -> Self {
        Self {
            returns: self.returns.clone(),
            params: self.params.clone(),
            directives: self.directives.clone(),
            body: None,
            ..*self
        }
    }

    /// Its instructions; none if it is only declared.
    pub fn instructions(&self) -> impl Iterator<Item = &Instruction<'a>> {
        self.body.iter().flat_map(|body| &body.instructions)
    }

    /// Whether it has an instruction with this opcode.
    pub fn has(&self, opcode: &str) -> bool {
        self.instructions().any(|own| own.opcode == opcode)
    }

    /// Where each parameter of a kernel lies in its packed parameter buffer.
    pub fn param_layout(&self) -> Vec<Param> {
        let narrow = |bytes: u64| u32::try_from(bytes).unwrap_or(u32::MAX);
        let mut end = 0_u32;
        let place = |param: &Variable<'_>| {
            let offset = end
                .checked_next_multiple_of(narrow(param.align))
                .unwrap_or(u32::MAX);
            let size = narrow(param.size.unwrap_or(8));
            end = offset.saturating_add(size);
            Param { offset, size }
        };
        self.params.iter().map(place).collect()
    }

    /// The numbers after a directive, such as `maxntid`, if the function has it.
    pub fn directive(&self, name: &str) -> Option<&[u64]> {
        let found = self
            .directives
            .iter()
            .find(|directive| directive.name == name);
        found.map(|directive| &directive.values[..])
    }
}

/// A directive of a function's header.
#[derive(Clone, Debug)]
pub struct Directive<'a> {
    /// Its name, without the dot.
    pub name: &'a str,
    /// Its numeric arguments.
    pub values: Vec<u64>,
    /// All of its text.
    pub text: &'a str,
}

/// The code of a function. Names are resolved, so analyses need not know about scopes.
#[derive(Clone, Debug, Default)]
pub struct Body<'a> {
    /// Its text with the braces, unless it has been edited.
    pub text: Option<&'a str>,
    /// Everything between the outer braces, in order.
    pub statements: Vec<Statement<'a>>,
    /// The instructions, in order.
    pub instructions: Vec<Instruction<'a>>,
    /// The registers that are used.
    pub registers: Vec<Register<'a>>,
    /// The labels.
    pub labels: Vec<Label<'a>>,
    /// Variables of any scope inside the function.
    pub variables: Vec<Variable<'a>>,
    /// Source positions.
    pub locations: Vec<Location<'a>>,
}

impl<'a> Body<'a> {
    /// Where an instruction comes from. Code that the compiler made up has line zero, and is put
    /// down to the line before it.
    pub fn place_of(&self, instruction: InstId) -> Option<&Location<'a>> {
        let earlier = &self.locations[..=self[instruction].location?.index()];
        let mut nearest = earlier.iter().rev().take(super::MAX_NESTING);
        nearest.find(|loc| !loc.text.is_empty() && (loc.line != 0 || loc.inlined_at.is_some()))
    }

    /// The instructions with their ids.
    pub fn iter(&self) -> impl Iterator<Item = (InstId, &Instruction<'a>)> {
        self.instructions
            .iter()
            .enumerate()
            .map(|(index, inst)| (InstId::new(index), inst))
    }
}

/// Lets a body be indexed by the id of one of its tables.
macro_rules! body_index {
    ($($id:ty => $table:ident: $element:ident,)*) => {$(
        impl<'a> std::ops::Index<$id> for Body<'a> {
            type Output = $element<'a>;

            fn index(&self, id: $id) -> &Self::Output {
                &self.$table[id.index()]
            }
        }
    )*};
}

body_index! {
    InstId => instructions: Instruction,
    RegId => registers: Register,
    LabelId => labels: Label,
    LocId => locations: Location,
}

/// One element of a body.
#[derive(Clone, Debug)]
pub enum Statement<'a> {
    /// An instruction.
    Instruction(InstId),
    /// A label, with its table or prototype if it names one.
    Label(LabelId),
    /// `{`.
    Open,
    /// `}`.
    Close,
    /// A `.reg` declaration.
    Registers(&'a str),
    /// A declaration of variables, and their indexes in [`Body::variables`].
    Variables(&'a str, Range<usize>),
    /// A `.loc`.
    Location(LocId),
    /// Any other directive, such as `.pragma`.
    Directive(&'a str),
}

/// A virtual register.
#[derive(Clone, Debug)]
pub struct Register<'a> {
    /// Its name, which registers of other scopes may share.
    pub name: &'a str,
    /// Its type, or that of its elements.
    pub ty: Type,
    /// Its type as declared, such as `.v2 .b32`.
    pub type_text: &'a str,
    /// How many elements it has; more than one in a vector.
    pub lanes: u32,
    /// It is declared in an inner scope.
    pub nested: bool,
}

/// A name for a place in the code, or for a table.
#[derive(Clone, Debug)]
pub struct Label<'a> {
    /// Its name, which labels of other scopes may share.
    pub name: &'a str,
    /// What it names.
    pub kind: LabelKind<'a>,
    /// It is declared in an inner scope.
    pub nested: bool,
}

/// What a [`Label`] names.
#[derive(Clone, Debug)]
pub enum LabelKind<'a> {
    /// The place before this instruction, which is one past the last at the end of the body.
    Code(InstId),
    /// A `.branchtargets` list.
    BranchTargets(Vec<LabelId>),
    /// A `.callprototype` or `.calltargets` directive, as text.
    Call(&'a str),
}

/// A position in the program's source.
#[derive(Clone, Debug)]
pub struct Location<'a> {
    /// A key of [`Module::files`].
    pub file: u32,
    /// The line, or zero for none.
    pub line: u32,
    /// The call that this code was inlined at.
    pub inlined_at: Option<LocId>,
    /// The directive's text.
    pub text: &'a str,
}
