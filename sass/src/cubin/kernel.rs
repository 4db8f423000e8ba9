//! One kernel of a cubin, with the separately compiled functions that it calls placed after it.

use std::collections::BTreeMap;

use gpusafe_plan::Param;

use super::attributes::{self, Attribute};
use super::elf::Elf;
use super::relocations::{self, Link, Relocation};
use crate::Refusal;
use crate::isa::{Arch, Flow, Instruction, WORD_BYTES, Word, encode, op};

/// The most instructions in a kernel and all that it calls.
pub const MAX_INSTRUCTIONS: usize = 1 << 18;
/// Where bank 0 tells of the shared memory that the driver reserves.
const RESERVED_SHARED_FIELDS: std::ops::Range<i32> = 0x110..0x130;
/// Marks a kernel in a symbol's `st_other`.
const ENTRY: u8 = 0x10;

/// A kernel or device function in the code.
#[derive(Clone, Debug)]
pub struct Function {
    /// Mangled name.
    pub name: String,
    pub(super) symbol: usize,
    /// The index of its first instruction.
    pub start: usize,
    /// Its original section, and the index of that section's first instruction.
    pub section: (usize, usize),
}

#[derive(Debug)]
pub struct Kernel<'a> {
    pub(super) file: Elf<'a>,
    pub(super) attributes: Vec<Attribute>,
    pub arch: Arch,
    pub code: Vec<Instruction>,
    /// In order, the kernel itself first.
    pub functions: Vec<Function>,
    /// By instruction. Calls to the module's own code are relative, and have none.
    pub relocations: BTreeMap<usize, Relocation>,
    /// The contents of [`super::ADDRESS_BANK`].
    pub addresses: Vec<Relocation>,
    pub params: Vec<Param>,
    /// Registers for each thread, of which code never names the last two.
    pub registers: u8,
    /// Its stack is as deep as the context allows.
    pub has_unbounded_stack: bool,
    /// Its checked form stays in the module, and so keeps the relocations of what it refers to.
    pub in_module: bool,
    uses_reserved_shared: bool,
}

fn index_of(offset: u32) -> usize {
    (offset / WORD_BYTES) as usize
}

pub fn offset_of(index: usize) -> u32 {
    u32::try_from(index).map_or(u32::MAX, |index| index.saturating_mul(WORD_BYTES))
}

impl<'a> Kernel<'a> {
    pub fn read(cubin: &'a [u8], name: &str, arch: Arch, in_module: bool) -> Result<Self, Refusal> {
        let file = Elf::parse(cubin)?;
        let is_kernel = |symbol: &super::elf::Symbol<'_>| {
            symbol.is_function() && symbol.other.0 & ENTRY != 0 && symbol.name == name.as_bytes()
        };
        let symbol = file
            .symbols
            .iter()
            .position(is_kernel)
            .ok_or(Refusal::NoKernel)?;
        let addresses = file
            .find(".nv.constant4", b"")
            .map(|bank| relocations::read(&file, bank));
        let mut kernel = Self {
            attributes: Vec::new(),
            arch,
            code: Vec::new(),
            functions: Vec::new(),
            relocations: BTreeMap::new(),
            addresses: addresses.transpose()?.unwrap_or_default(),
            params: Vec::new(),
            registers: 0,
            has_unbounded_stack: false,
            in_module,
            uses_reserved_shared: false,
            file,
        };
        kernel.link(kernel.file.symbols[symbol].section.into())?;
        if kernel
            .functions
            .first()
            .is_none_or(|first| (first.symbol, first.start) != (symbol, 0))
        {
            return Err(Refusal::damaged("a kernel does not start its section"));
        }
        let mut constants = kernel.code.iter().filter_map(Instruction::constant);
        kernel.uses_reserved_shared = constants
            .any(|(bank, offset, _)| bank == 0 && RESERVED_SHARED_FIELDS.contains(&offset));
        kernel.read_params()?;
        kernel.read_needs()?;
        kernel.refuse_other_relocations()?;
        Ok(kernel)
    }

    /// Places section `first`, and after it every section that it calls.
    fn link(&mut self, first: usize) -> Result<(), Refusal> {
        let mut starts = BTreeMap::from([(first, self.append(first)?)]);
        let mut next = 0;
        while let Some((&index, relocation)) = self.relocations.range(next..).next() {
            next = index + 1;
            let Link::Code(section) = relocation.link else {
                continue;
            };
            let (within, is_call) = (relocation.addend, self.code[index].opcode() == op::CALL_ABS);
            // An address that is not a return address could be stored, and outlive this copy.
            let is_taken = !is_call && (within == 0 || !starts.contains_key(&section));
            let symbol = self.file.symbols[relocation.symbol];
            let is_closed = is_call && is_device_runtime(symbol.name);
            if self.in_module && (is_taken || is_closed) {
                self.relocations.entry(index).and_modify(|relocation| {
                    relocation.link = Link::Extern(symbol.text());
                    relocation.addend = within.wrapping_sub_unsigned(symbol.value);
                });
                continue;
            } else if is_taken {
                return Err(Refusal::FunctionAddress);
            }
            let start = match starts.get(&section) {
                Some(&start) => start,
                None => self.append(section)?,
            };
            starts.insert(section, start);
            let target = within.saturating_add(offset_of(start).into());
            if !(0..offset_of(self.code.len()).into()).contains(&target) {
                return Err(Refusal::damaged("a relocation points nowhere"));
            }
            if is_call {
                let old = self.code[index].word;
                let call = self.decode(encode::call().when(old.guard()).with(
                    105,
                    23,
                    old.get(105, 23),
                ))?;
                self.code[index] =
                    self.decode(call.with_distance(target - i64::from(offset_of(next))))?;
                self.relocations.remove(&index);
            } else if let Some(relocation) = self.relocations.get_mut(&index) {
                (relocation.addend, relocation.symbol) = (target, self.functions[0].symbol);
            }
        }
        Ok(())
    }

    fn decode(&self, word: Word) -> Result<Instruction, Refusal> {
        Instruction::decode(word, self.arch)
            .ok_or_else(|| Refusal::Unknown(format!("opcode {:#05x}", word.get(0, 12))))
    }

    /// Adds the code, symbols, relocations and attributes of a section, and gives where it starts.
    fn append(&mut self, index: usize) -> Result<usize, Refusal> {
        let start = self.code.len();
        let section = self.file.sections.get(index);
        let name = section.and_then(|section| section.name.strip_prefix(b".text."));
        let (section, name) = section
            .zip(name)
            .ok_or_else(|| Refusal::damaged("a function has no code"))?;
        if start > 0 && is_device_runtime(name)
            || is_device_runtime_kernel(&String::from_utf8_lossy(name))
        {
            return Err(Refusal::DeviceRuntime);
        }
        let words = section.data.as_chunks().0;
        if words.is_empty() || start + words.len() > MAX_INSTRUCTIONS {
            return Err(Refusal::Limit("instructions"));
        }
        let code = words
            .iter()
            .map(|&word| self.decode(Word(u128::from_le_bytes(word))));
        let code = code.collect::<Result<Vec<_>, _>>()?;
        self.code.extend(code);

        let first_function = self.functions.len();
        for (number, symbol) in self.file.symbols.iter().enumerate() {
            if symbol.is_function()
                && usize::from(symbol.section) == index
                && symbol.value < section.data.len() as u64
            {
                let within = index_of(u32::try_from(symbol.value).unwrap_or_default());
                let function = Function {
                    name: symbol.text(),
                    symbol: number,
                    start: start + within,
                    section: (index, start),
                };
                self.functions.push(function);
            }
        }
        self.functions[first_function..].sort_by_key(|function| function.start);
        for relocation in relocations::read(&self.file, index)? {
            let at = start + index_of(relocation.offset);
            if relocation.offset % WORD_BYTES != 0
                || at >= self.code.len()
                || self.relocations.insert(at, relocation).is_some()
            {
                return Err(Refusal::Unknown(
                    "a relocation inside an instruction".into(),
                ));
            }
        }
        let own = attributes::parse(self.file.contents(".nv.info.", name))?;
        self.adopt_attributes(own, start)?;
        Ok(start)
    }

    /// Of a called function only the lists of instructions count: the linker has folded the rest
    /// into the kernel's.
    fn adopt_attributes(&mut self, own: Vec<Attribute>, start: usize) -> Result<(), Refusal> {
        for mut attribute in own {
            let mut offsets = attribute.offsets()?;
            if attribute.name == attributes::JUMP_TARGETS {
                offsets.extend(attribute.tables()?.into_iter().flat_map(|table| table.1));
            }
            for &at in &offsets {
                attribute.words[at] = attribute.words[at].saturating_add(offset_of(start));
                if index_of(attribute.words[at]) >= self.code.len() {
                    return Err(Refusal::damaged("an attribute points past the code"));
                }
            }
            match self
                .attributes
                .iter_mut()
                .find(|other| other.name == attribute.name)
            {
                _ if start == 0 => self.attributes.push(attribute),
                // 0x29 has a register for each offset in 0x28.
                _ if offsets.is_empty() && attribute.name != 0x29 => {}
                Some(other) => other.words.extend(attribute.words),
                None => self.attributes.push(attribute),
            }
        }
        Ok(())
    }

    fn read_params(&mut self) -> Result<(), Refusal> {
        let mut params = BTreeMap::new();
        for attribute in &self.attributes {
            let (place, size) = match (attribute.name, &attribute.words[..]) {
                (attributes::PARAMETER, &[_, place, size]) => (place, size >> 18),
                (attributes::LARGE_PARAMETER, &[_, place, size]) => (place, size & 0xffff),
                (attributes::PARAMETER_BANK, &[_, bank])
                    if bank & 0xffff != self.arch.parameter_base() =>
                {
                    return Err(Refusal::Unknown("a place for parameters".into()));
                }
                _ => continue,
            };
            params.insert(
                place & 0xffff,
                Param {
                    offset: place >> 16,
                    size,
                },
            );
        }
        self.params = params.values().copied().collect();
        let in_order = self
            .params
            .is_sorted_by(|one, next| one.offset + one.size <= next.offset);
        if !in_order || !params.keys().copied().eq((0..).take(params.len())) {
            return Err(Refusal::damaged("its parameters overlap"));
        }
        Ok(())
    }

    fn read_needs(&mut self) -> Result<(), Refusal> {
        let (symbol, section) = (self.functions[0].symbol, self.functions[0].section.0);
        let all = attributes::parse(self.file.contents(".nv.info", b""))?;
        let own = |name| {
            all.iter().find_map(|attribute| match attribute.words[..] {
                [own, value] if attribute.name == name && own as usize == symbol => Some(value),
                _ => None,
            })
        };
        self.has_unbounded_stack = own(attributes::STACK_SIZE) == Some(attributes::UNBOUNDED);
        let count = own(attributes::REGISTERS).unwrap_or(self.file.sections[section].info >> 24);
        self.registers = count
            .try_into()
            .map_err(|_| Refusal::damaged("too many registers"))?;
        Ok(())
    }

    /// The kernel's own banks may hold texture references, or the addresses of its code.
    fn refuse_other_relocations(&self) -> Result<(), Refusal> {
        for bank in [".nv.constant0.", ".nv.constant2."] {
            if let Some(bank) = self.file.find(bank, self.name())
                && !relocations::read(&self.file, bank)?.is_empty()
            {
                return Err(Refusal::Unknown(
                    "a relocation of the kernel's own constants".into(),
                ));
            }
        }
        Ok(())
    }

    pub(super) fn name(&self) -> &'a [u8] {
        self.file.symbols[self.functions[0].symbol].name
    }

    /// Bytes of parameters.
    pub fn param_bytes(&self) -> u32 {
        self.params.last().map_or(0, |last| last.offset + last.size)
    }

    /// At least so much of the block's shared memory is there in every launch.
    pub fn static_shared_end(&self) -> u64 {
        let section = self.file.find(".nv.shared.", self.name());
        section.map_or(0, |section| self.file.sections[section].zeroed)
    }

    /// Where the shared memory starts that it may use. Before that lies what the driver reserves, which
    /// a kernel reaches through addresses from the driver.
    pub fn shared_start(&self) -> u32 {
        if self.uses_reserved_shared {
            0
        } else {
            self.arch.reserved_shared_bytes()
        }
    }

    /// For each instruction, whether it can be reached other than from the one before.
    pub fn targets(&self) -> Vec<bool> {
        let named = self.code.iter().enumerate().flat_map(|(index, one)| {
            let is_call = matches!(one.flow(index), Flow::Call(_) | Flow::IndirectCall);
            one.target(index)
                .into_iter()
                .chain(is_call.then_some(index + 1))
        });
        let starts = self.functions.iter().map(|function| function.start);
        let mut targets = vec![false; self.code.len()];
        for target in named
            .chain(starts)
            .chain(self.jump_tables().into_values().flatten())
        {
            targets
                .get_mut(target)
                .into_iter()
                .for_each(|is_target| *is_target = true);
        }
        targets
    }

    /// The function that holds instruction `index`.
    pub fn function_at(&self, index: usize) -> &Function {
        let after = self
            .functions
            .partition_point(|function| function.start <= index);
        &self.functions[after - 1]
    }

    pub(super) fn words_of(&self, name: u8) -> impl Iterator<Item = &Attribute> {
        self.attributes
            .iter()
            .filter(move |attribute| attribute.name == name)
    }

    /// The instructions that the driver is told of, which must not be copied.
    pub fn listed(&self) -> impl Iterator<Item = usize> {
        let is_hint = |name| {
            matches!(
                name,
                attributes::USED_BYTES | attributes::ANNOTATIONS | 0x2e
            )
        };
        let lists = self
            .attributes
            .iter()
            .filter(move |attribute| !is_hint(attribute.name));
        let listed = lists.flat_map(|list| {
            list.offsets()
                .into_iter()
                .flatten()
                .map(|at| index_of(list.words[at]))
        });
        listed.chain(self.relocations.keys().copied())
    }

    /// The loads and stores that the compiler says are of spilled registers.
    pub fn spills(&self) -> impl Iterator<Item = usize> {
        let pairs = self
            .words_of(attributes::ANNOTATIONS)
            .flat_map(|list| list.words.as_chunks().0);
        pairs.map(|&[_, offset]| index_of(offset))
    }

    /// The loads that the compiler made wider, each with a bit for the bytes that the program reads.
    pub fn widened_loads(&self) -> impl Iterator<Item = (usize, u32)> {
        let pairs = self
            .words_of(attributes::USED_BYTES)
            .flat_map(|list| list.words.as_chunks().0);
        pairs.map(|&[offset, used]| (index_of(offset), used))
    }

    /// Each jump through a table, with its targets.
    pub fn jump_tables(&self) -> BTreeMap<usize, Vec<usize>> {
        let mut tables = BTreeMap::new();
        for list in self.words_of(attributes::JUMP_TARGETS) {
            for (jump, targets) in list.tables().into_iter().flatten() {
                tables.insert(
                    index_of(list.words[jump]),
                    list.words[targets].iter().copied().map(index_of).collect(),
                );
            }
        }
        tables
    }

    /// If `instruction` reads the generic address of [`super::VARIABLE_BANK`], from which of its bytes.
    pub fn reads_constants_address(&self, instruction: &Instruction) -> Option<u32> {
        let (0, offset, None) = instruction.constant()? else {
            return None;
        };
        let within = u32::try_from(offset - self.arch.constants_address()).ok();
        within.filter(|&within| within < 8)
    }

    /// A variable of [`super::VARIABLE_BANK`] with its offset there, and the size of that bank. None
    /// if the bank needs no copying: it is the module's own, or holds only the tables of CUDA's mathematics.
    pub fn constants(&self) -> Option<(String, u64, u64)> {
        let bank = (self.file.find(".nv.constant3", b"")).filter(|_| !self.in_module)?;
        let is_table = |name: &[u8]| name.starts_with(b"__cr_") || name.starts_with(b"__cudart_");
        let mut symbols = self.file.symbols.iter();
        let variable = symbols.find(|symbol| {
            usize::from(symbol.section) == bank && symbol.size > 0 && !is_table(symbol.name)
        })?;
        Some((
            variable.text(),
            variable.value,
            self.file.sections[bank].data.len() as u64,
        ))
    }
}

/// Whether a kernel is one of those that CUDA's device runtime brings into a module.
pub fn is_device_runtime_kernel(name: &str) -> bool {
    name.contains("_cuda_device_runtime_c")
}

/// Whether a function belongs to the library behind dynamic parallelism, which is NVIDIA's own.
pub fn is_device_runtime(name: &[u8]) -> bool {
    let is_api = name
        .strip_prefix(b"cuda")
        .is_some_and(|rest| rest.first().is_some_and(u8::is_ascii_uppercase));
    is_api || name.starts_with(b"__cudaCDP") || name.starts_with(b"cnp")
}
