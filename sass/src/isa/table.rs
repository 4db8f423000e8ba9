//! One row for each opcode: which fields of the word are operands, and when its result is ready.
//!
//! A kernel with an opcode that has no row runs unchanged.

use std::sync::LazyLock;

use super::Word;

/// When an instruction's results may be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timing {
    /// After so many cycles.
    Fixed(u8),
    /// When a scoreboard says so.
    Scoreboard,
    /// It steers or synchronises threads, so it is never copied and nothing moves across it.
    Control,
}

/// How many registers an instruction's result fills.
#[derive(Clone, Copy, Debug)]
pub enum Width {
    /// So many, or fewer if the first is not aligned to that.
    Registers(u8),
    /// By the size field of a load.
    Load,
    /// By the type field of an atomic, or of a load that reduces.
    Atomic,
    /// One for each matrix of `LDSM`.
    Matrices,
    /// Two if this bit is set.
    TwoIf(u32),
    /// By the result type of a conversion.
    Converted,
    /// By the shape of a warpgroup's product.
    Accumulator,
}

/// A result at bit 16.
pub const D: u32 = 1;
/// A register at bit 24.
pub const A: u32 = 1 << 1;
/// At bit 32, by the form: a register, an immediate, a constant or a uniform register.
pub const B: u32 = 1 << 2;
/// A register at bit 64.
pub const C: u32 = 1 << 3;
/// A register at bit 32, in every form.
pub const R32: u32 = 1 << 4;
/// A register at bit 16 that is read.
pub const R16: u32 = 1 << 5;
/// A second result at bit 64.
pub const D64: u32 = 1 << 6;
/// All of its registers and predicates are uniform ones.
pub const U: u32 = 1 << 7;
/// Its result, and no other operand, is uniform.
pub const UD: u32 = 1 << 8;
/// If bit 91 is set, a uniform register at bit 24.
pub const U24: u32 = 1 << 9;
/// Likewise at bit 32.
pub const U32: u32 = 1 << 10;
/// Likewise at bit 40.
pub const U40: u32 = 1 << 11;
/// Likewise at bit 64.
pub const U64: u32 = 1 << 12;
/// A predicate result at bit 81.
pub const O81: u32 = 1 << 13;
/// A predicate result at bit 84.
pub const O84: u32 = 1 << 14;
/// A predicate operand at bit 87.
pub const I87: u32 = 1 << 15;
/// A predicate operand at bit 77.
pub const I77: u32 = 1 << 16;
/// A predicate operand at bit 68.
pub const I68: u32 = 1 << 17;
/// An inverted predicate operand at bit 64.
pub const I64: u32 = 1 << 18;

const AB: u32 = A | B;
const DAB: u32 = D | AB;
const DABC: u32 = DAB | C;
const SETP: u32 = AB | O81 | O84 | I87;
const ADD3: u32 = DABC | O81 | O84 | I87 | I77;
const CARRY: u32 = DABC | O81 | I87;
const ATOM: u32 = D | A | R32 | O81;
const TEXTURE: u32 = D | D64 | A | R32 | U40 | O81;

/// What is known of an opcode.
#[derive(Debug)]
pub struct Row {
    /// The low nine bits of the word, or all twelve where the form picks another instruction.
    code: u16,
    /// As nvdisasm prints it, without modifiers.
    pub name: &'static str,
    pub timing: Timing,
    pub fields: u32,
    pub result: Width,
    /// The most registers that one operand reads.
    pub span: u8,
}

const ALU: Timing = Timing::Fixed(6);
const LONG: Timing = Timing::Fixed(12);
const MATRIX: Timing = Timing::Fixed(40);
const ASYNC: Timing = Timing::Scoreboard;
const CONTROL: Timing = Timing::Control;
const ONE: Width = Width::Registers(1);
const TWO: Width = Width::Registers(2);
const FOUR: Width = Width::Registers(4);

macro_rules! rows {
    ($($code:literal $name:ident $(as $alias:ident)?: $timing:expr, $fields:expr, $result:expr, $span:literal;)*) => {
        const ROWS: &[Row] = &[$(Row {
            code: $code, name: stringify!($name), timing: $timing, fields: $fields, result: $result, span: $span,
        },)*];

        /// The opcodes that passes tell apart.
        #[allow(missing_docs)]
        pub mod op {
            $($(pub const $alias: u16 = $code & 0x1ff;)?)*
        }
    };
}

use Width::{Accumulator, Atomic, Converted, Load, Matrices, TwoIf};

#[rustfmt::skip]
rows! {
    0x001 PMTRIG: CONTROL, I87, ONE, 1;
    0x002 MOV as MOV: ALU, D | B, ONE, 1;
    0x003 P2R as P2R: ALU, DAB, ONE, 1;
    0x004 R2P as R2P: ALU, AB, ONE, 1;
    0x005 CS2R as CS2R: LONG, D, TwoIf(80), 1;
    0x006 VOTE: ALU, D | O81 | I87, ONE, 1;
    0x007 SEL as SEL: ALU, DAB | I87, ONE, 1;
    0x008 FSEL as FSEL: ALU, DAB | I87, ONE, 1;
    0x009 FMNMX: ALU, DAB | I87, ONE, 1;
    0x00a FSET: ALU, DAB | I87, ONE, 1;
    0x00b FSETP: ALU, SETP, ONE, 1;
    0x00c ISETP as ISETP: ALU, SETP | I68, ONE, 1;
    0x00f VIMNMX3: ALU, DABC | I87, ONE, 1;
    0x010 IADD3 as IADD3: ALU, ADD3, ONE, 1;
    0x011 LEA as LEA: ALU, CARRY, ONE, 1;
    0x012 LOP3 as LOP3: ALU, CARRY, ONE, 1;
    0x013 IABS: ALU, D | B, ONE, 1;
    0x014 VABSDIFF: ALU, DABC | O81, ONE, 1;
    0x015 VABSDIFF4: ALU, DABC | O81, ONE, 1;
    0x016 PRMT: ALU, DABC, ONE, 1;
    0x017 IMNMX: ALU, DAB | I87, ONE, 1;
    0x019 SHF as SHF: ALU, DABC, ONE, 1;
    0x01a SGXT: ALU, DAB, ONE, 1;
    0x01b BMSK: ALU, DAB, ONE, 1;
    0x01c PLOP3: ALU, O81 | O84 | I87 | I77 | I68, ONE, 1;
    0x01d PLOP3: ALU, B | O81 | O84 | I87 | I68, ONE, 1;
    0x01e PLOP3: ALU, B | C | O81 | O84 | I87, ONE, 1;
    0x01f PLOP3: ALU, AB | C | O81 | O84, ONE, 1;
    0x020 FMUL: ALU, DAB, ONE, 1;
    0x021 FADD: ALU, DAB, ONE, 1;
    0x022 FSWZADD: ALU, D | A | C, ONE, 1;
    0x023 FFMA: ALU, DABC, ONE, 1;
    0x024 IMAD as IMAD: ALU, DABC | I87, ONE, 1;
    0x025 IMAD as IMAD_WIDE: ALU, CARRY, TWO, 2;
    0x026 IDP: ALU, DABC, ONE, 1;
    0x027 IMAD: ALU, CARRY, ONE, 2;
    0x028 DMUL: LONG, DAB, TWO, 2;
    0x029 DADD: LONG, DAB, TWO, 2;
    0x229 DADD: LONG, D | A | C, TWO, 2;
    0x02a DSETP as DSETP: LONG, SETP, ONE, 2;
    0x02b DFMA: LONG, DABC, TWO, 2;
    0x02d PREEXIT: CONTROL, 0, ONE, 1;
    0x02e ACQBULK: CONTROL, 0, ONE, 1;
    0x02f ELECT: CONTROL, D | UD | O81 | I87, ONE, 1;
    0x030 HADD2: ALU, DAB, ONE, 1;
    0x031 HFMA2: ALU, DABC, ONE, 1;
    0x032 HMUL2: ALU, DAB, ONE, 1;
    0x033 HSET2: ALU, DAB | I87, ONE, 1;
    0x034 HSETP2: ALU, SETP, ONE, 1;
    0x035 HFMA2 as HFMA2_MMA: LONG, DABC, ONE, 1;
    0x036 VIADD as VIADD: ALU, DAB, ONE, 1;
    0x037 IMMA as IMMA: MATRIX, DABC, FOUR, 4;
    0x038 I2I: ALU, D | B, ONE, 1;
    0x039 I2IP: ALU, DABC, ONE, 1;
    0x03a MOVM: ASYNC, D | A, ONE, 1;
    0x03b LDSM as LDSM: ASYNC, D | A | U32, Matrices, 1;
    0x03c HMMA as HMMA: MATRIX, DABC, FOUR, 4;
    0x03d BMMA: MATRIX, DABC, FOUR, 4;
    0x03e F2FP: ALU, DABC, ONE, 1;
    0x03f DMMA: MATRIX, DABC, Width::Registers(8), 16;
    0x040 HMNMX2: ALU, DAB | I87, ONE, 1;
    0x043 F2IP: ALU, DABC, ONE, 1;
    0x044 STSM as STSM: ASYNC, A | R32 | U64, ONE, 4;
    0x045 I2FP: ALU, D | B, ONE, 1;
    0x046 VIADDMNMX: ALU, DABC | I87, ONE, 1;
    0x047 VHMNMX: ALU, DABC | I87, ONE, 1;
    0x048 VIMNMX: ALU, DAB | O81 | O84 | I87, ONE, 1;
    0x07a QMMA as QMMA: MATRIX, DABC, FOUR, 4;

    0x082 UMOV as UMOV: ALU, U | D | B, ONE, 1;
    0x083 UP2UR as UP2UR: ALU, U | DAB, ONE, 1;
    0x084 UR2UP as UR2UP: ALU, U | AB, ONE, 1;
    0x086 VOTEU as VOTEU: LONG, D | UD | O81 | I87, ONE, 1;
    0x087 USEL as USEL: ALU, U | DAB | I87, ONE, 1;
    0x08c UISETP: ALU, U | SETP | I68, ONE, 1;
    0x090 UIADD3 as UIADD3: ALU, U | ADD3, ONE, 1;
    0x091 ULEA as ULEA: ALU, U | CARRY, ONE, 1;
    0x092 ULOP3 as ULOP3: ALU, U | CARRY, ONE, 1;
    0x096 UPRMT as UPRMT: ALU, U | DABC, ONE, 1;
    0x097 UIADD3 as UIADD3_64: ALU, U | ADD3, TWO, 2;
    0x099 USHF as USHF: ALU, U | DABC, ONE, 1;
    0x09a USGXT: ALU, U | DAB, ONE, 1;
    0x09b UBMSK: ALU, U | DAB, ONE, 1;
    0x09c UPLOP3: ALU, U | O81 | O84 | I87 | I77 | I68, ONE, 1;
    0x09d UPLOP3: ALU, U | B | O81 | O84 | I87 | I68, ONE, 1;
    0x09e UPLOP3: ALU, U | B | C | O81 | O84 | I87, ONE, 1;
    0x09f UPLOP3: ALU, U | AB | C | O81 | O84, ONE, 1;
    0x0a4 UIMAD as UIMAD: ALU, U | DABC | I87, ONE, 1;
    0x0a5 UIMAD as UIMAD_WIDE: ALU, U | CARRY, TWO, 2;
    0x0b9 ULDC as ULDC: ALU, U | D, Load, 1;
    0x0ba UF2FP: ALU, U | DAB, ONE, 1;
    0x0bb ULDC as ULDC_INDEXED: ALU, U | D | A, Load, 1;
    0x0bc UCLEA: ALU, U | DAB | O81, TWO, 2;
    0x0bd UFLO: LONG, U | D | B | O81, ONE, 1;
    0x0be UBREV: LONG, U | D | B, ONE, 1;
    0x0bf UPOPC: LONG, U | D | B, ONE, 1;
    0x0ca R2UR as R2UR: Timing::Fixed(13), D | UD | A | O81, ONE, 1;

    0x100 FLO: ASYNC, D | B | O81, ONE, 1;
    0x101 BREV: ASYNC, D | B, ONE, 1;
    0x102 FCHK: ASYNC, AB | O81, ONE, 1;
    0x104 F2F: ASYNC, D | B, ONE, 1;
    0x105 F2I: ASYNC, D | B, ONE, 1;
    0x106 I2F: ASYNC, D | B, ONE, 1;
    0x107 FRND: ASYNC, D | B, ONE, 1;
    0x108 MUFU: ASYNC, D | B, ONE, 1;
    0x109 POPC: ASYNC, D | B, ONE, 1;
    0x110 F2F: ASYNC, D | B, Converted, 2;
    0x111 F2I: ASYNC, D | B, Converted, 2;
    0x112 I2F: ASYNC, D | B, Converted, 2;
    0x113 FRND: ASYNC, D | B, TWO, 2;
    0x118 NOP: ALU, 0, ONE, 1;
    0x119 S2R as S2R: ASYNC, D, ONE, 1;
    0x11a DEPBAR: CONTROL, 0, ONE, 1;
    0x11b ENDCOLLECTIVE: CONTROL, I87, ONE, 1;
    0x11c B2R: CONTROL, D | O81, ONE, 1;
    0x11d BAR as BAR: CONTROL, 0, ONE, 1;
    0x31d BAR: CONTROL, R32, ONE, 1;
    0x51d BAR: CONTROL, R32, ONE, 1;
    0x91d BAR: CONTROL, R32, ONE, 1;

    0x141 BSYNC: CONTROL, I87, ONE, 1;
    0x142 BREAK: CONTROL, I87, ONE, 1;
    0x143 CALL as CALL_ABS: CONTROL, I87, ONE, 1;
    0x343 CALL: CONTROL, A | I87, ONE, 2;
    0x144 CALL as CALL_REL: CONTROL, I87, ONE, 1;
    0x344 CALL: CONTROL, A | I87, ONE, 2;
    0x145 BSSY as BSSY: CONTROL, I87, ONE, 1;
    0x146 YIELD: CONTROL, I87, ONE, 1;
    0x147 BRA as BRA: CONTROL, U24 | I87, ONE, 1;
    0x148 WARPSYNC as WARPSYNC: CONTROL, I87, ONE, 1;
    0x348 WARPSYNC: CONTROL, A | R32 | I87, ONE, 1;
    0x149 BRX as BRX: CONTROL, A | I87, ONE, 2;
    0x14d EXIT as EXIT: CONTROL, I87, ONE, 1;
    0x14e LEPC as LEPC: CONTROL, D, TWO, 1;
    0x150 RET as RET: CONTROL, A | I87, ONE, 2;
    0x355 BMOV: CONTROL, D, ONE, 1;
    0x156 BMOV: CONTROL, B, ONE, 1;
    0x157 BMOV: CONTROL, B, ONE, 2;
    0xf55 BMOV: CONTROL, 0, ONE, 1;
    0xf56 BMOV: CONTROL, 0, ONE, 1;
    0x158 BRXU as BRXU: CONTROL, U24 | I87, ONE, 2;
    0x15c BPT: CONTROL, 0, ONE, 1;
    0x15d NANOSLEEP: CONTROL, B | I87, ONE, 1;

    0x160 TEX as TEX: ASYNC, TEXTURE, TWO, 4;
    0x161 TEX: ASYNC, TEXTURE, TWO, 4;
    0x163 TLD4: ASYNC, TEXTURE, TWO, 4;
    0x164 TLD4: ASYNC, TEXTURE, TWO, 4;
    0x166 TLD: ASYNC, TEXTURE, TWO, 4;
    0x167 TLD: ASYNC, TEXTURE, TWO, 4;
    0x16c TXD: ASYNC, TEXTURE, TWO, 4;
    0x16d TXD: ASYNC, TEXTURE, TWO, 4;
    0x16f TXQ: ASYNC, D | D64 | A | U40, TWO, 4;
    0x170 TXQ: ASYNC, D | D64 | A | U40, TWO, 4;
    0x197 SULD: ASYNC, D | A | U40 | O81, FOUR, 4;
    0x198 SULD: ASYNC, D | A | C | O81, FOUR, 4;
    0x199 SULD: ASYNC, D | A | U40 | O81, FOUR, 4;
    0x19a SULD as SULD: ASYNC, D | A | C | O81, FOUR, 4;
    0x19b SUST: ASYNC, A | R32 | U40, ONE, 4;
    0x19c SUST: ASYNC, A | R32 | C, ONE, 4;
    0x19d SUST: ASYNC, A | R32 | U40, ONE, 4;
    0x19e SUST: ASYNC, A | R32 | C, ONE, 4;

    0x180 LD as LD: ASYNC, D | A | U32 | I64, Load, 2;
    0x181 LDG as LDG: ASYNC, D | A | U32 | O81 | I64, Load, 2;
    0x182 LDC as LDC: ASYNC, D | A, Load, 1;
    0x183 LDL as LDL: ASYNC, D | A | U32, Load, 2;
    0x184 LDS as LDS: ASYNC, D | A | U32, Load, 1;
    0x185 ST as ST: ASYNC, A | R32 | U64, ONE, 4;
    0x385 ST: ASYNC, A | C, ONE, 4;
    0x186 STG as STG: ASYNC, A | R32 | U64, ONE, 4;
    0x187 STL as STL: ASYNC, A | R32 | U64, ONE, 4;
    0x188 STS as STS: ASYNC, A | R32 | U64, ONE, 4;
    0x189 SHFL as SHFL: ASYNC, D | A | O81, ONE, 1;
    0x389 SHFL: ASYNC, D | A | R32 | C | O81, ONE, 1;
    0x589 SHFL: ASYNC, D | A | R32 | O81, ONE, 1;
    0x989 SHFL: ASYNC, D | A | C | O81, ONE, 1;
    0x18a ATOM as ATOM: ASYNC, ATOM | U64, Atomic, 4;
    0x18b ATOM as ATOM_CAS: ASYNC, ATOM | C, Atomic, 4;
    0x18c ATOMS as ATOMS: ASYNC, D | A | R32 | U64, Atomic, 4;
    0x18d ATOMS as ATOMS_CAS: ASYNC, D | A | R32 | C, Atomic, 4;
    0x18e RED as RED: ASYNC, A | R32 | U64, ONE, 4;
    0x18f CCTL: CONTROL, A | U32, ONE, 2;
    0x190 CCTLL: CONTROL, A | U32, ONE, 2;
    0x192 MEMBAR: CONTROL, 0, ONE, 1;
    0x1a1 MATCH: ASYNC, D | A | O81, ONE, 2;
    0x1a2 ATOM as ATOM_FLOAT: ASYNC, ATOM | U64, Atomic, 4;
    0x1a3 ATOMG as ATOMG_FLOAT: ASYNC, ATOM | U64, Atomic, 4;
    0x1a4 LDGMC as LDGMC: ASYNC, D | A | U64, Atomic, 2;
    0x1a5 LDGMC as LDGMC_FLOAT: ASYNC, D | A | U64, Atomic, 2;
    0x1a6 RED as RED_FLOAT: ASYNC, A | R32 | U64, ONE, 4;
    0x1a7 SYNCS as SYNCS: CONTROL, D | A | R32 | U64, TWO, 2;
    0x5a7 SYNCS: CONTROL, A | R32 | U64 | O81, ONE, 2;
    0x1a8 ATOMG as ATOMG: ASYNC, ATOM | U64, Atomic, 4;
    0x1a9 ATOMG as ATOMG_CAS: ASYNC, ATOM | C, Atomic, 4;
    0x1aa QSPC: ASYNC, D | A | U32 | O81, ONE, 2;
    0x1ab ERRBAR: CONTROL, 0, ONE, 1;
    0x5ab CGAERRBAR: CONTROL, 0, ONE, 1;
    0x1ae LDGSTS as LDGSTS: ASYNC, R16 | A | U64 | I87, ONE, 2;
    0x1af LDGDEPBAR: CONTROL, 0, ONE, 1;
    0x1b0 ARRIVES: CONTROL, A | U64, ONE, 1;
    0x1b1 SYNCS: CONTROL, A | U64, ONE, 1;
    0x5b1 SYNCS: CONTROL, D | A | U64, TWO, 1;
    0x1b2 SYNCS as SYNCS_UNIFORM: CONTROL, U | D | A | R32, TWO, 2;
    0x1b4 UTMALDG: CONTROL, U | A | R32 | C | U40, ONE, 10;
    0x1b5 UTMASTG: CONTROL, U | A | R32 | C | U40, ONE, 10;
    0x1b6 UTMAREDG: CONTROL, U | A | R32 | C | U40, ONE, 10;
    0x1b7 UTMACMDFLUSH: CONTROL, U, ONE, 1;
    0x1b8 UTMAPF: CONTROL, U | A | R32 | C | U40, ONE, 10;
    0x1b9 UTMACCTL: CONTROL, U | A, ONE, 2;
    0x1ba UBLKCP as UBLKCP: CONTROL, U | A | R32 | C | U40, ONE, 2;
    0x1bb UBLKRED as UBLKRED: CONTROL, U | A | R32 | C | U40, ONE, 2;
    0x1bc UBLKPF: CONTROL, U | A | C | U40, ONE, 2;
    0x1bd STAS as STAS: ASYNC, A | R32 | U64, ONE, 4;
    0x1be REDAS as REDAS: ASYNC, A | R32 | U64, ONE, 4;
    0x1c2 R2UR as R2UR_ASYNC: ASYNC, D | UD | A | O81, ONE, 1;
    0x1c3 S2UR as S2UR: ASYNC, U | D, ONE, 1;
    0x1c4 REDUX: ASYNC, D | UD | A, ONE, 1;
    0x1c5 WARPGROUP as WARPGROUP: CONTROL, 0, ONE, 1;
    0x1c6 FENCE: CONTROL, 0, ONE, 1;
    0x1c7 UCGABAR: CONTROL, 0, ONE, 1;
    0x1c8 USETMAXREG as USETMAXREG: CONTROL, U | O81, ONE, 1;
    0x1c9 USETSHMSZ: CONTROL, U, ONE, 1;
    0x1f0 HGMMA as HGMMA: CONTROL, D | C | U24, Accumulator, 4;
    0xdf0 HGMMA: CONTROL, D | A | C | U32, Accumulator, 4;
    0x1f1 IGMMA as IGMMA: CONTROL, D | C | U24, Accumulator, 4;
    0xdf1 IGMMA: CONTROL, D | A | C | U32, Accumulator, 4;
    0x1f2 BGMMA as BGMMA: CONTROL, D | C | U24, Accumulator, 4;
    0xdf2 BGMMA: CONTROL, D | A | C | U32, Accumulator, 4;
    0x1f3 QGMMA as QGMMA: CONTROL, D | C | U24, Accumulator, 4;
    0xdf3 QGMMA: CONTROL, D | A | C | U32, Accumulator, 4;
}

static BY_CODE: LazyLock<Vec<Option<&Row>>> = LazyLock::new(|| {
    let mut rows = vec![None; 1 << 12];
    for row in ROWS {
        rows[usize::from(row.code)] = Some(row);
    }
    rows
});

/// The row of `word`.
pub fn row(word: Word) -> Option<&'static Row> {
    let opcode = usize::from(word.opcode());
    BY_CODE[usize::from(word.form()) << 9 | opcode].or(BY_CODE[opcode])
}
