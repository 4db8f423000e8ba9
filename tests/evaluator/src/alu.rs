//! Instructions that only compute: each becomes a function from source bits to result bits.
#![allow(clippy::cast_possible_truncation, reason = "PTX arithmetic wraps")]

use std::cmp::Ordering;

use gpusafe_ptx::ir::{Instruction, Type, TypeKind};

/// Takes up to four sources. The caller cuts the result to its register's width.
pub type Compute = Box<dyn Fn([u64; 4]) -> u64>;

pub fn mask(bits: u32) -> u64 {
    u64::MAX >> (64 - bits.min(64))
}

/// The number that `value` stands for as a `ty`.
pub fn number(value: u64, ty: Type) -> i128 {
    let spare = 64 - ty.bits.min(64);
    match ty.kind {
        TypeKind::Signed => ((value << spare).cast_signed() >> spare).into(),
        _ => (value << spare >> spare).into(),
    }
}

fn saturate(value: i128, ty: Type) -> i128 {
    match ty.kind {
        TypeKind::Signed => value.clamp(-(1 << (ty.bits - 1)), (1 << (ty.bits - 1)) - 1),
        _ => value.clamp(0, mask(ty.bits).into()),
    }
}

fn real(value: u64, ty: Type) -> f64 {
    match ty.bits {
        32 => f32::from_bits(value as u32).into(),
        _ => f64::from_bits(value),
    }
}

pub fn from_real(value: f64, bits: u32) -> u64 {
    match bits {
        32 if value.is_nan() => 0x7fff_ffff,
        32 => (value as f32).to_bits().into(),
        _ => value.to_bits(),
    }
}

fn is_float(ty: Type) -> bool {
    ty.kind == TypeKind::Float
}

/// The function for an instruction with one result, if it is known.
pub fn compute(inst: &Instruction<'_>) -> Option<Compute> {
    let ty = inst.ty()?;
    let half = |name: &str| name.contains("f16") || name.ends_with("x2") || name == "tf32";
    if inst.modifiers().any(|name| half(name) || name == "cc") {
        return None;
    }
    match inst.opcode {
        "cvt" => convert(inst, inst.types().next()?, ty),
        "setp" => compare(inst, ty),
        "set" => {
            let (holds, result) = (compare(inst, ty)?, inst.types().next()?);
            let truth = if is_float(result) {
                from_real(1.0, result.bits)
            } else {
                u64::MAX
            };
            Some(Box::new(move |sources| holds(sources) * truth))
        }
        _ if is_float(ty) => float(inst, inst.opcode, ty),
        _ => bitwise(inst, ty).or_else(|| integer(inst, inst.opcode, ty)),
    }
}

/// The function from an atomic's old value and operands to its new value.
pub fn atomic(inst: &Instruction<'_>) -> Option<Compute> {
    let ty = inst.ty()?;
    inst.modifiers().find_map(|name| -> Option<Compute> {
        let function: fn(u64, u64, u64) -> u64 = match name {
            "exch" => |_, new, _| new,
            "cas" => |old, expected, new| if old == expected { new } else { old },
            "inc" => |old, limit, _| if old >= limit { 0 } else { old + 1 },
            "dec" => |old, limit, _| {
                if old == 0 || old > limit {
                    limit
                } else {
                    old - 1
                }
            },
            _ if is_float(ty) => return float(inst, name, ty),
            _ => return integer(inst, name, ty),
        };
        let mask = mask(ty.bits);
        Some(Box::new(move |[old, a, b, _]| {
            function(old & mask, a & mask, b & mask)
        }))
    })
}

fn integer(inst: &Instruction<'_>, name: &str, ty: Type) -> Option<Compute> {
    let function: fn(i128, i128) -> i128 = match name {
        "add" => |a, b| a + b,
        "sub" => |a, b| a - b,
        "mul" | "mad" => i128::wrapping_mul,
        "mul24" | "mad24" if ty.kind == TypeKind::Signed => {
            |a, b| (a << 104 >> 104) * (b << 104 >> 104)
        }
        "mul24" | "mad24" => |a, b| (a & 0xff_ffff) * (b & 0xff_ffff),
        "div" => |a, b| a.checked_div(b).unwrap_or(-1),
        "rem" => |a, b| a.checked_rem(b).unwrap_or(-1),
        "min" => i128::min,
        "max" => i128::max,
        "abs" => |a, _| a.abs(),
        "neg" => |a, _| -a,
        "sad" => |a, b| (a - b).abs(),
        "and" => |a, b| a & b,
        "or" => |a, b| a | b,
        "xor" => |a, b| a ^ b,
        "not" => |a, _| !a,
        "cnot" => |a, _| (a == 0).into(),
        _ => return None,
    };
    let shift = match inst.has("hi") {
        true if name.ends_with("24") => 16,
        true => ty.bits,
        false => 0,
    };
    let (adds, saturates, relu) = (
        matches!(name, "mad" | "mad24" | "sad"),
        inst.has("sat"),
        inst.has("relu"),
    );
    Some(Box::new(move |[a, b, c, _]| {
        let mut result = function(number(a, ty), number(b, ty)) >> shift;
        if saturates {
            result = saturate(result, ty);
        }
        if relu {
            result = result.max(0);
        }
        (result as u64).wrapping_add(if adds { c } else { 0 })
    }))
}

fn bitwise(inst: &Instruction<'_>, ty: Type) -> Option<Compute> {
    let (bits, all) = (ty.bits, mask(ty.bits));
    let width = u64::from(bits);
    let (left, wraps, distance) = (inst.has("l"), inst.has("wrap"), inst.has("shiftamt"));
    let amount = move |value: u64| {
        if wraps {
            value & 31
        } else {
            (value & 0xffff_ffff).min(width)
        }
    };
    let low = |count: u64| ((1_u128 << count) - 1) as u64;
    Some(match inst.opcode {
        "shl" => Box::new(move |[a, b, ..]| (u128::from(a) << amount(b)) as u64),
        "shr" => Box::new(move |[a, b, ..]| (number(a, ty) >> amount(b)) as u64),
        "shf" if left => Box::new(move |[a, b, c, _]| (b << 32 | a & all) << amount(c) >> 32),
        "shf" => Box::new(move |[a, b, c, _]| (b << 32 | a & all) >> amount(c)),
        "popc" => Box::new(move |[a, ..]| (a & all).count_ones().into()),
        "clz" => Box::new(move |[a, ..]| ((a & all).leading_zeros() + bits - 64).into()),
        "brev" => Box::new(move |[a, ..]| a.reverse_bits() >> (64 - bits)),
        "bmsk" => Box::new(move |[a, b, ..]| low(amount(b)) << amount(a)),
        "bfind" => Box::new(move |[a, ..]| {
            let value = number(a, ty);
            let found = (if value < 0 { !value } else { value }).checked_ilog2();
            found
                .map_or(u32::MAX, |bit| if distance { bits - 1 - bit } else { bit })
                .into()
        }),
        "bfe" => Box::new(move |[a, at, count, _]| match (count & 0xff).min(width) {
            0 => 0,
            count => number(
                (number(a, ty) >> (at & 0xff).min(width)) as u64,
                Type {
                    bits: count as u32,
                    ..ty
                },
            ) as u64,
        }),
        "bfi" => Box::new(move |[field, base, at, count]| {
            let shifted = |value: u64| (u128::from(value) << (at & 0xff).min(width)) as u64;
            let place = shifted(low((count & 0xff).min(width)));
            base & !place | shifted(field) & place
        }),
        "lop3" => Box::new(|[a, b, c, table]| {
            let pick = |value: u64, row: u64, bit: u64| if row & bit != 0 { value } else { !value };
            let rows = (0..8).filter(|row| table >> row & 1 != 0);
            rows.fold(0, |sum, row| {
                sum | pick(a, row, 4) & pick(b, row, 2) & pick(c, row, 1)
            })
        }),
        "prmt" if inst.modifiers().count() == 1 => Box::new(move |[a, b, selectors, _]| {
            let bytes = (b << 32 | a & all).to_le_bytes();
            let pick = |selector: u64| match bytes[selector as usize & 7] {
                byte if selector & 8 != 0 => (byte >> 7) * 0xff,
                byte => byte,
            };
            u32::from_le_bytes([0, 4, 8, 12].map(|at| pick(selectors >> at))).into()
        }),
        _ => return None,
    })
}

fn float(inst: &Instruction<'_>, name: &str, ty: Type) -> Option<Compute> {
    let function: fn(f64, f64, f64) -> f64 = match name {
        "add" => |a, b, _| a + b,
        "sub" => |a, b, _| a - b,
        "mul" => |a, b, _| a * b,
        "div" => |a, b, _| a / b,
        "fma" | "mad" if ty.bits == 32 => |a, b, c| (a as f32).mul_add(b as f32, c as f32).into(),
        "fma" | "mad" => f64::mul_add,
        "min" => |a, b, _| a.min(b),
        "max" => |a, b, _| a.max(b),
        "abs" => |a, _, _| a.abs(),
        "neg" => |a, _, _| -a,
        "copysign" => |a, b, _| b.copysign(a),
        "sqrt" => |a, _, _| a.sqrt(),
        "rsqrt" => |a, _, _| a.sqrt().recip(),
        "rcp" => |a, _, _| a.recip(),
        "ex2" => |a, _, _| a.exp2(),
        "lg2" => |a, _, _| a.log2(),
        "sin" => |a, _, _| a.sin(),
        "cos" => |a, _, _| a.cos(),
        "tanh" => |a, _, _| a.tanh(),
        _ => return None,
    };
    let finish = float_result(inst, ty);
    Some(Box::new(move |[a, b, c, _]| {
        finish(function(real(a, ty), real(b, ty), real(c, ty)))
    }))
}

fn float_result(inst: &Instruction<'_>, ty: Type) -> impl Fn(f64) -> u64 + use<> {
    let saturates = inst.has("sat");
    move |value| match saturates {
        true if value.is_nan() => 0,
        true => from_real(value.clamp(0.0, 1.0), ty.bits),
        false => from_real(value, ty.bits),
    }
}

fn convert(inst: &Instruction<'_>, to: Type, from: Type) -> Option<Compute> {
    type Rounding = fn(f64) -> f64;
    let roundings: [(&str, Rounding); 4] = [
        ("rni", f64::round_ties_even),
        ("rzi", f64::trunc),
        ("rmi", f64::floor),
        ("rpi", f64::ceil),
    ];
    let rounding = roundings.iter().find(|(name, _)| inst.has(name));
    let round = rounding.map_or(std::convert::identity as Rounding, |found| found.1);
    let finish = float_result(inst, to);
    Some(match (is_float(to), is_float(from)) {
        _ if inst.has("pack") => return None,
        (true, true) => Box::new(move |[a, ..]| finish(round(real(a, from)))),
        (true, false) => Box::new(move |[a, ..]| finish(number(a, from) as f64)),
        (false, true) => Box::new(move |[a, ..]| saturate(round(real(a, from)) as i128, to) as u64),
        _ if inst.has("sat") => Box::new(move |[a, ..]| saturate(number(a, from), to) as u64),
        _ => Box::new(move |[a, ..]| number(number(a, from) as u64, to) as u64),
    })
}

/// Gives the predicate in bit 0. A fourth source of 1 inverts the comparison, as for `setp`'s
/// second result.
fn compare(inst: &Instruction<'_>, ty: Type) -> Option<Compute> {
    let name = inst.modifiers().next()?;
    let (name, unordered) = match name {
        "nan" => (name, true),
        "num" => (name, false),
        _ => name
            .strip_suffix('u')
            .map_or((name, false), |name| (name, true)),
    };
    let test: fn(Ordering) -> bool = match name {
        "eq" => Ordering::is_eq,
        "ne" => Ordering::is_ne,
        "lt" | "lo" => Ordering::is_lt,
        "le" | "ls" => Ordering::is_le,
        "gt" | "hi" => Ordering::is_gt,
        "ge" | "hs" => Ordering::is_ge,
        "num" => |_| true,
        "nan" => |_| false,
        _ => return None,
    };
    let join: fn(u64, u64) -> u64 = match inst
        .modifiers()
        .find(|name| matches!(*name, "and" | "or" | "xor"))
    {
        Some("and") => |a, b| a & b,
        Some("or") => |a, b| a | b,
        Some(_) => |a, b| a ^ b,
        None => |a, _| a,
    };
    Some(Box::new(move |[a, b, other, invert]| {
        let holds = match is_float(ty) {
            true => real(a, ty)
                .partial_cmp(&real(b, ty))
                .map_or(unordered, test),
            false => test(number(a, ty).cmp(&number(b, ty))),
        };
        join(u64::from(holds) ^ invert, other & 1)
    }))
}
