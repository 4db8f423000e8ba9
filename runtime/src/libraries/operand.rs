//! The bytes that an operand takes: a vector or a matrix, or a strided batch of them.

use std::fmt;

use gpusafe_report::{Operation, counted};
use smallvec::SmallVec;

use crate::findings::Span;

/// Lines of contiguous elements. All distances count elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    bits: u64,
    length: u64,
    lines: u64,
    pitch: u64,
    /// What a line is called.
    line: &'static str,
    batch: u64,
    stride: i64,
}

impl Shape {
    pub fn contiguous(bits: u64, count: u64) -> Self {
        Self::column_major(bits, count, 1, count)
    }

    /// With a negative increment, BLAS walks the same elements from the other end.
    pub fn vector(bits: u64, count: u64, increment: i64) -> Self {
        Self::column_major(bits, 1, count, increment.unsigned_abs())
    }

    pub fn column_major(bits: u64, rows: u64, columns: u64, pitch: u64) -> Self {
        Self {
            bits,
            length: rows,
            lines: columns,
            pitch,
            line: "column",
            batch: 1,
            stride: 0,
        }
    }

    pub fn row_major(bits: u64, rows: u64, columns: u64, pitch: u64) -> Self {
        Self {
            line: "row",
            ..Self::column_major(bits, columns, rows, pitch)
        }
    }

    pub fn batched(self, batch: u64, stride: i64) -> Self {
        Self {
            batch,
            stride,
            ..self
        }
    }

    fn bytes(self, elements: u64) -> u64 {
        let bits = u128::from(elements) * u128::from(self.bits);
        let bytes = bits.div_ceil(8).try_into().ok();
        bytes.filter(|_| elements != u64::MAX).unwrap_or(u64::MAX)
    }

    /// The elements from the first of one member of the batch to its last, or else `u64::MAX`.
    fn reach(self) -> u64 {
        Span::rows(Operation::Read, 0, self.pitch, self.length, self.lines).length
    }

    fn is_empty(self) -> bool {
        self.batch == 0 || self.reach() == 0
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let element = match self.bits {
            bits if bits.is_multiple_of(8) => format!("{}-byte element", bits / 8),
            bits => format!("{bits}-bit element"),
        };
        match (self.length, self.lines, self.pitch) {
            (count, 1, _) | (1, count, 1) => write!(out, "{}", counted(count, &element))?,
            (1, count, pitch) => write!(out, "{}, {pitch} apart", counted(count, &element))?,
            (length, lines, pitch) => write!(
                out,
                "{} of {}, with leading dimension {pitch}",
                counted(lines, self.line),
                counted(length, &element)
            )?,
        }
        if self.batch > 1 {
            write!(
                out,
                ", in a batch of {} with stride {}",
                self.batch, self.stride
            )?;
        }
        Ok(())
    }
}

/// Memory that a call is told to use. It is never empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operand {
    /// Its name in the library's documentation.
    pub name: &'static str,
    pub operation: Operation,
    pub pointer: u64,
    pub shape: Shape,
}

impl Operand {
    /// From its lowest byte to its highest. A negative stride puts the first below the pointer.
    pub fn span(&self) -> Span {
        let shape = self.shape;
        let others = (shape.batch - 1).saturating_mul(shape.stride.unsigned_abs());
        let below = if shape.stride < 0 {
            shape.bytes(others)
        } else {
            0
        };
        let length = shape.bytes(others.saturating_add(shape.reach()));
        Span::new(self.operation, self.pointer.wrapping_sub(below), length)
    }

    /// The members of a batch that leaves gaps, each of which may be an allocation of its own.
    pub fn scattered(&self) -> Option<impl Iterator<Item = Span>> {
        let (shape, mut address) = (self.shape, self.pointer);
        let distance = shape.stride.unsigned_abs();
        let (step, length) = (shape.bytes(distance), shape.bytes(shape.reach()));
        let step = if shape.stride < 0 {
            step.wrapping_neg()
        } else {
            step
        };
        let members = (0..shape.batch).map(move |_| {
            let member = Span::new(self.operation, address, length);
            address = address.wrapping_add(step);
            member
        });
        (distance > shape.reach() && shape.bytes(distance) < 1 << 63).then_some(members)
    }
}

/// The operands of one call.
#[derive(Debug, Default)]
pub struct Operands {
    pub list: SmallVec<[Operand; 6]>,
    /// The call uses further memory, whose place or size the host does not know.
    pub incomplete: bool,
}

impl Operands {
    pub fn add(&mut self, name: &'static str, operation: Operation, pointer: u64, shape: Shape) {
        if !shape.is_empty() {
            self.list.push(Operand {
                name,
                operation,
                pointer,
                shape,
            });
        }
    }

    /// Adds an array of `count` pointers. Reading these would mean waiting for the GPU.
    pub fn add_pointers(&mut self, name: &'static str, pointer: u64, count: u64) {
        self.add(name, Operation::Read, pointer, Shape::contiguous(64, count));
        self.incomplete = true;
    }

    /// Each operand's name and bytes, as in `A=24 C=96`.
    #[cfg(test)]
    pub fn lengths(&self) -> String {
        let length = |operand: &Operand| format!("{}={}", operand.name, operand.span().length);
        let rest = self.incomplete.then(|| "...".to_owned());
        Vec::from_iter(self.list.iter().map(length).chain(rest)).join(" ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const POINTER: u64 = 10_000;

    fn operand(shape: Shape) -> Option<Operand> {
        let mut operands = Operands::default();
        operands.add("A", Operation::Read, POINTER, shape);
        operands.list.pop()
    }

    fn span(shape: Shape) -> Option<(u64, u64)> {
        operand(shape).map(|operand| (operand.span().address, operand.span().length))
    }

    #[test]
    fn the_last_line_needs_no_padding() {
        assert_eq!(
            span(Shape::column_major(32, 3, 5, 10)),
            Some((POINTER, 172))
        );
        assert_eq!(span(Shape::row_major(32, 3, 5, 10)), Some((POINTER, 100)));
        assert_eq!(span(Shape::vector(64, 4, -3)), Some((POINTER, 80)));
        assert_eq!(span(Shape::column_major(4, 3, 2, 4)), Some((POINTER, 4)));
    }

    #[test]
    fn nothing_is_no_operand() {
        assert_eq!(span(Shape::column_major(32, 0, 5, 10)), None);
        assert_eq!(span(Shape::column_major(32, 5, 0, 10)), None);
        assert_eq!(span(Shape::contiguous(32, 5).batched(0, 5)), None);
    }

    #[test]
    fn a_batch_reaches_as_far_as_its_stride_takes_it_either_way() {
        let batch = |stride| span(Shape::contiguous(32, 10).batched(3, stride));
        assert_eq!(batch(0), Some((POINTER, 40)));
        assert_eq!(batch(16), Some((POINTER, 168)));
        assert_eq!(batch(-16), Some((POINTER - 128, 168)));
    }

    #[test]
    fn a_span_runs_from_the_lowest_element_to_the_highest() {
        for case in 0..4 * 4 * 5 * 4 * 7 {
            let [rows, columns, pitch, batch] =
                [case % 4, case / 4 % 4, case / 16 % 5, case / 80 % 4];
            let stride = [-30, -1, 0, 1, 5, 12, 30][usize::try_from(case / 320).unwrap()];
            let address = |index: u64| {
                let member = (index / (rows * columns)).cast_signed();
                let element = index % rows + index / rows % columns * pitch;
                (POINTER + 2 * element).wrapping_add_signed(2 * member * stride)
            };
            let all = (0..rows * columns * batch).map(address);
            let ends = all.clone().min().zip(all.max());
            let shape = Shape::column_major(16, rows, columns, pitch).batched(batch, stride);
            assert_eq!(
                span(shape),
                ends.map(|(low, high)| (low, high + 2 - low)),
                "{shape:?}"
            );
        }
    }

    #[test]
    fn huge_sizes_do_not_wrap_to_small_ones() {
        for shape in [
            Shape::contiguous(64, 1 << 61),
            Shape::column_major(4, 1, 1 << 40, 1 << 40),
            Shape::contiguous(8, 1).batched(5, i64::MIN),
        ] {
            assert_eq!(span(shape).unwrap().1, u64::MAX, "{shape}");
        }
    }

    #[test]
    fn only_a_batch_with_gaps_may_be_scattered() {
        let members = |stride| {
            let operand = operand(Shape::contiguous(32, 10).batched(2, stride))?;
            Some(Vec::from_iter(
                operand.scattered()?.map(|span| span.address),
            ))
        };
        assert_eq!(members(10), None);
        assert_eq!(members(-100), Some(vec![POINTER, POINTER - 400]));
    }

    #[test]
    fn shapes_read_as_the_documentation_has_them() {
        assert_eq!(Shape::vector(32, 7, 1).to_string(), "7 4-byte elements");
        assert_eq!(
            Shape::vector(4, 7, -2).to_string(),
            "7 4-bit elements, 2 apart"
        );
        assert_eq!(
            Shape::row_major(16, 3, 5, 8).batched(2, 24).to_string(),
            "3 rows of 5 2-byte elements, with leading dimension 8, in a batch of 2 with stride 24"
        );
    }
}
