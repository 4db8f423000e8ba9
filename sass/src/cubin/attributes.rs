//! The records of `.nv.info` sections, which tell the driver about a function.

use crate::Refusal;

pub const PARAMETER_BANK: u8 = 0x0a;
pub const EXTERNS: u8 = 0x0f;
pub const FRAME_SIZE: u8 = 0x11;
pub const STACK_SIZE: u8 = 0x12;
pub const PARAMETER: u8 = 0x17;
pub const PARAMETER_BYTES: u8 = 0x19;
pub const MAX_REGISTERS: u8 = 0x1b;
pub const MAX_STACK_SIZE: u8 = 0x23;
pub const REGISTERS: u8 = 0x2f;
pub const JUMP_TARGETS: u8 = 0x34;
pub const USED_BYTES: u8 = 0x44;
pub const LARGE_PARAMETER: u8 = 0x45;
pub const ANNOTATIONS: u8 = 0x55;

/// The stack size of a kernel whose needs cannot be known.
pub const UNBOUNDED: u32 = u32::MAX;

/// The format of a record with a 16-bit value, and of one whose value follows it.
const HALF: u8 = 3;
const SIZED: u8 = 4;
/// The only known kind of annotation.
const SPILL: u32 = 1;

#[derive(Clone, Debug)]
pub struct Attribute {
    format: u8,
    pub name: u8,
    /// The value of a record that is not [`SIZED`].
    pub half: u16,
    pub words: Vec<u32>,
}

impl Attribute {
    pub fn sized(name: u8, words: Vec<u32>) -> Self {
        Self {
            format: SIZED,
            name,
            half: 0,
            words,
        }
    }

    pub fn half(name: u8, half: u16) -> Self {
        Self {
            format: HALF,
            name,
            half,
            words: Vec::new(),
        }
    }

    /// Which of its words are the offsets of instructions. Refuses an attribute that is not known,
    /// since it might hold some.
    pub fn offsets(&self) -> Result<Vec<usize>, Refusal> {
        let every = |first: usize, step: usize| (first..self.words.len()).step_by(step).collect();
        Ok(match self.name {
            0x1c | 0x1d | 0x25 | 0x27 | 0x28 | 0x2d | 0x31 | 0x46 | 0x47 | 0x57 | 0x59 => {
                every(0, 1)
            }
            0x2e | USED_BYTES => every(0, 2),
            0x39 => every(0, 4),
            ANNOTATIONS if self.words.iter().step_by(2).all(|&kind| kind == SPILL) => every(1, 2),
            JUMP_TARGETS => self.tables()?.into_iter().map(|table| table.0).collect(),
            // Block and cluster shapes, parameters, barriers, versions and the driver's workarounds.
            0x04
            | 0x05
            | PARAMETER_BANK
            | EXTERNS
            | 0x10
            | PARAMETER
            | PARAMETER_BYTES
            | MAX_REGISTERS
            | 0x1e
            | 0x21
            | 0x29..=0x2c
            | 0x30
            | 0x32
            | 0x35..=0x38
            | 0x3d..=0x3f
            | 0x41
            | 0x42
            | LARGE_PARAMETER
            | 0x4a
            | 0x4c
            | 0x50
            | 0x53
            | 0x54
            | 0x5b
            | 0x5f => Vec::new(),
            name => return Err(Refusal::Unknown(format!("attribute {name:#04x}"))),
        })
    }

    /// Of one of the whole module: the symbol of the function whose needs it states, if it does that.
    pub fn function(&self) -> Result<Option<usize>, Refusal> {
        match (self.name, &self.words[..]) {
            (REGISTERS | FRAME_SIZE | STACK_SIZE | MAX_STACK_SIZE, &[symbol, _]) => {
                Ok(Some(symbol as usize))
            }
            (_, []) => Ok(None),
            (name, _) => Err(Refusal::Unknown(format!("attribute {name:#04x}"))),
        }
    }

    /// Of [`JUMP_TARGETS`]: which word is the offset of each jump, and which are its targets.
    pub fn tables(&self) -> Result<Vec<(usize, std::ops::Range<usize>)>, Refusal> {
        let (mut tables, mut at) = (Vec::new(), 0);
        while at < self.words.len() {
            let end = self.words.get(at + 2).map(|&count| at + 3 + count as usize);
            let end = end.filter(|&end| end <= self.words.len());
            let end = end.ok_or_else(|| Refusal::damaged("a jump table is cut short"))?;
            tables.push((at, at + 3..end));
            at = end;
        }
        Ok(tables)
    }
}

pub fn parse(mut section: &[u8]) -> Result<Vec<Attribute>, Refusal> {
    let mut attributes = Vec::new();
    while let Some((&[format, name, low, high], rest)) = section.split_first_chunk() {
        let half = u16::from_le_bytes([low, high]);
        let length = if format == SIZED { half.into() } else { 0 };
        let value = rest.get(..length).filter(|_| length % 4 == 0);
        let value = value.ok_or_else(|| Refusal::damaged("an attribute is cut short"))?;
        let words = value
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(u32::from_le_bytes)
            .collect();
        attributes.push(Attribute {
            format,
            name,
            half,
            words,
        });
        section = &rest[length..];
    }
    Ok(attributes)
}

pub fn to_bytes(attributes: &[Attribute]) -> Vec<u8> {
    let mut section = Vec::new();
    for attribute in attributes {
        let half = match attribute.format {
            SIZED => u16::try_from(4 * attribute.words.len()).unwrap_or(u16::MAX),
            _ => attribute.half,
        };
        section.extend([attribute.format, attribute.name]);
        section.extend(half.to_le_bytes());
        section.extend(attribute.words.iter().flat_map(|word| word.to_le_bytes()));
    }
    section
}
