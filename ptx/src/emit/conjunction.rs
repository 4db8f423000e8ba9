//! A predicate that is built up from comparisons, in as few instructions as they allow.

use super::bounds::Bounds;
use super::code::{Code, emit};
use crate::roots::Root;

/// The 32-bit accesses of one length to one object. All are inside it if the farthest is.
struct Reach {
    root: Root,
    length: String,
    /// The greatest distance from the object's first byte, as an unsigned number.
    farthest: String,
    places: String,
}

/// A conjunction of comparisons.
pub(super) struct Conjunction {
    /// The predicate that holds those made so far.
    pub ok: String,
    reaches: Vec<Reach>,
    /// For each alignment, the bits that are set in any address that needs it.
    low_bits: Vec<(u32, String)>,
}

impl Conjunction {
    pub fn new(code: &mut Code<'_, '_, '_>) -> Self {
        let ok = code.predicate();
        emit!(code, "mov.pred {ok}, 1;");
        Self {
            ok,
            reaches: Vec::new(),
            low_bits: Vec::new(),
        }
    }

    /// Requires that `length` bytes from `first` lie within the bounds of a root, given with the
    /// width of its addresses.
    pub fn within(
        &mut self,
        code: &mut Code<'_, '_, '_>,
        (root, bits): (Root, u32),
        first: &str,
        length: &str,
        bounds: &Bounds,
    ) {
        let Bounds { base, size } = bounds;
        if bits == 32 {
            // Newer GPUs add and take the maximum in one instruction.
            let minus = code.compute(32, "sub.s32", format_args!("0, {base}"));
            let distance = code.compute(32, "add.s32", format_args!("{first}, {minus}"));
            match self
                .reaches
                .iter_mut()
                .find(|reach| reach.root == root && reach.length == length)
            {
                Some(reach) => {
                    reach.farthest = code.compute(
                        32,
                        "max.u32",
                        format_args!("{distance}, {}", reach.farthest),
                    )
                }
                None => {
                    let places = places(code, size, length);
                    self.reaches.push(Reach {
                        root,
                        length: length.to_owned(),
                        farthest: distance,
                        places,
                    });
                }
            }
            return;
        }
        let ok = &self.ok;
        let distance = code.compute(64, "sub.s64", format_args!("{first}, {base}"));
        if let Some(places) = constant_places(size, length) {
            return emit!(code, "setp.lt.and.u64 {ok}, {distance}, {places}, {ok};");
        }
        // Neither the bytes before nor those after may be negative, which the high words tell.
        let rest = code.compute(64, "sub.s64", format_args!("{size}, {distance}"));
        let after = code.compute(64, "sub.s64", format_args!("{rest}, {length}"));
        let signs = code.compute(64, "or.b64", format_args!("{distance}, {after}"));
        let high = code.compute(64, "shr.u64", format_args!("{signs}, 32"));
        let high = code.compute(32, "cvt.u32.u64", format_args!("{high}"));
        emit!(code, "setp.ge.and.s32 {ok}, {high}, 0, {ok};");
    }

    /// Like [`Conjunction::within`] for 32-bit addresses, with no step in common.
    pub fn within_from_end(
        &mut self,
        code: &mut Code<'_, '_, '_>,
        first: &str,
        length: &str,
        bounds: &Bounds,
    ) {
        let places = places(code, &bounds.size, length);
        let end = code.compute(32, "add.s32", format_args!("{}, {places}", bounds.base));
        let last = code.compute(32, "sub.s32", format_args!("{end}, 1"));
        let distance = code.compute(32, "sub.s32", format_args!("{last}, {first}"));
        emit!(
            code,
            "setp.lt.and.u32 {0}, {distance}, {places}, {0};",
            self.ok
        );
    }

    /// Requires that the low word of an address is a multiple of `align`.
    pub fn aligned(&mut self, code: &mut Code<'_, '_, '_>, address: String, align: u32) {
        match self.low_bits.iter_mut().find(|(known, _)| *known == align) {
            Some((_, bits)) => {
                *bits = code.compute(32, "or.b32", format_args!("{bits}, {address}"))
            }
            None => self.low_bits.push((align, address)),
        }
    }

    /// Gives the predicate.
    pub fn finish(self, code: &mut Code<'_, '_, '_>) -> String {
        let ok = self.ok;
        for Reach {
            farthest, places, ..
        } in self.reaches
        {
            emit!(code, "setp.lt.and.u32 {ok}, {farthest}, {places}, {ok};");
        }
        for (align, bits) in self.low_bits {
            let low = code.compute(32, "and.b32", format_args!("{bits}, {}", align - 1));
            emit!(code, "setp.eq.and.u32 {ok}, {low}, 0, {ok};");
        }
        ok
    }
}

fn constant_places(size: &str, length: &str) -> Option<u64> {
    Some((size.parse::<u64>().ok()? + 1).saturating_sub(length.parse().ok()?))
}

/// At how many addresses an access of `length` bytes can start in `size` bytes, in 32 bits.
fn places(code: &mut Code<'_, '_, '_>, size: &str, length: &str) -> String {
    if let Some(places) = constant_places(size, length) {
        return places.to_string();
    }
    let beyond = code.compute(32, "sub.s32", format_args!("{length}, 1"));
    let enough = code.compute(32, "max.u32", format_args!("{size}, {beyond}"));
    code.compute(32, "sub.s32", format_args!("{enough}, {beyond}"))
}
