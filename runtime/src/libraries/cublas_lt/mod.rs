//! The operands of `cublasLtMatmul`.

mod descriptors;
#[cfg(test)]
mod tests;

use gpusafe_report::Operation::{self, Read, Write};

pub use descriptors::QUERIES;
use descriptors::{Descriptor, Layout, Order, epilogue, matmul};

use super::arguments::{Arguments, Parameter};
use super::element::{DataType, Factor};
use super::operand::{Operands, Shape};

/// `cublasLtMatmulMatrixScale_t`.
const SCALAR_SCALE: i32 = 0;
const OUTER_SCALES: i32 = 3;

/// The floats that go with narrow types: the attributes of the pointer and of its scaling mode.
const SCALES: [(&str, Operation, u32, Option<u32>); 8] = [
    ("A_SCALE_POINTER", Read, matmul::A_SCALE, Some(31)),
    ("B_SCALE_POINTER", Read, matmul::B_SCALE, Some(32)),
    ("C_SCALE_POINTER", Read, 19, Some(33)),
    ("D_SCALE_POINTER", Read, 20, Some(34)),
    ("AMAX_D_POINTER", Write, 21, None),
    ("EPILOGUE_AUX_SCALE_POINTER", Read, 23, Some(35)),
    ("EPILOGUE_AUX_AMAX_POINTER", Write, 24, None),
    ("D_OUT_SCALE_POINTER", Write, 36, Some(37)),
];

/// One call, as its operands are gathered.
struct Matmul<'a> {
    arguments: &'a Arguments,
    descriptor: Descriptor,
    input: DataType,
    result: Layout,
    operands: Operands,
}

/// None for arguments that cuBLASLt rejects or that gpusafe does not understand.
///
/// # Safety
/// `arguments` are those of a call into the library whose [`QUERIES`] are at `queries`.
pub unsafe fn operands(arguments: &Arguments, queries: &[usize]) -> Option<Operands> {
    use Parameter::*;
    // SAFETY: the caller's promise.
    let open = |query: usize, parameter| unsafe {
        Descriptor::new(*queries.get(query)?, arguments.word(parameter))
    };
    let layout = |parameter| Layout::of(&open(1, parameter)?);
    let descriptor = open(0, MatmulDescriptor).filter(|_| arguments.word(Handle) != 0)?;
    let (a, b, d) = (layout(LayoutA)?, layout(LayoutB)?, layout(LayoutD)?);
    let [m, k] = a.size(descriptor.get(matmul::TRANS_A)?)?;
    if (m, b.size(descriptor.get(matmul::TRANS_B)?)?) != (d.rows, [k, d.columns]) {
        return None;
    }
    if [d.rows, d.columns, d.batch].contains(&0) {
        return Some(Operands::default());
    }
    let mut call = Matmul {
        arguments,
        descriptor,
        input: a.element,
        result: d,
        operands: Operands::default(),
    };
    // SAFETY: the caller's promise.
    let [alpha, beta] = unsafe { call.add_factors() }?;
    if k != 0 && alpha != Factor::Zero {
        call.add_matrix("A", Read, A, a)?;
        call.add_matrix("B", Read, B, b)?;
    }
    if beta != Factor::Zero {
        let c = layout(LayoutC).filter(|c| (c.rows, c.columns) == (d.rows, d.columns))?;
        call.add_matrix("C", Read, C, c)?;
    }
    call.add_matrix("D", Write, D, d)?;
    call.operands.incomplete |= call.add_epilogue().is_none();
    call.add_scales();
    if let workspace @ 1.. = arguments.word(Workspace) {
        let shape = Shape::contiguous(8, arguments.word(WorkspaceBytes));
        call.operands.add("workspace", Write, workspace, shape);
    }
    Some(call.operands)
}

impl Matmul<'_> {
    fn add_matrix(
        &mut self,
        name: &'static str,
        operation: Operation,
        pointer: Parameter,
        layout: Layout,
    ) -> Option<()> {
        let (pointer, batch) = (
            self.arguments.word(pointer),
            layout.batch.min(self.result.batch),
        );
        if layout.has_pointers {
            self.operands.add_pointers(name, pointer, batch);
        } else {
            let shape = layout.shape()?.batched(batch, layout.stride);
            self.operands.add(name, operation, pointer, shape);
            self.operands.incomplete |= layout.order == Order::Tiles;
        }
        Some(())
    }

    /// Adds those of `alpha` and `beta` that are on the device, and reads the others.
    ///
    /// # Safety
    /// The factors are where the descriptor says.
    unsafe fn add_factors(&mut self) -> Option<[Factor; 2]> {
        let element = DataType(self.descriptor.get(matmul::FACTOR_TYPE)?);
        let scalar = Shape::contiguous(element.bits()?, 1);
        let vector = Shape::contiguous(element.bits()?, self.result.rows);
        let [alpha, beta] = [Parameter::Alpha, Parameter::Beta].map(|it| self.arguments.word(it));
        // SAFETY: the caller's promise.
        let read = |pointer| unsafe { element.factor(pointer) };
        let mut add = |name, pointer, shape| {
            self.operands.add(name, Read, pointer, shape);
            Factor::Other
        };
        Some(match self.descriptor.get::<i32>(matmul::POINTER_MODE)? {
            0 => [read(alpha)?, read(beta)?],
            1 => [add("alpha", alpha, scalar), add("beta", beta, scalar)],
            2 => [add("alpha", alpha, vector), add("beta", beta, vector)],
            3 => [add("alpha", alpha, vector), Factor::Zero],
            4 => {
                let stride = self.descriptor.get(matmul::ALPHA_STRIDE)?;
                [
                    add("alpha", alpha, vector.batched(self.result.batch, stride)),
                    read(beta)?,
                ]
            }
            _ => return None,
        })
    }

    /// The type that `attribute` names, if the program has set it.
    fn chosen_type(&self, attribute: u32) -> Option<DataType> {
        let chosen = self.descriptor.get::<i32>(attribute);
        chosen.filter(|&chosen| chosen != -1).map(DataType)
    }

    /// Adds the bias and the auxiliary matrix. None if it cannot tell their sizes.
    fn add_epilogue(&mut self) -> Option<()> {
        use epilogue::*;
        const WITH_BIAS: u32 = BIAS | BIAS_GRADIENT | BIAS_GRADIENT_A | BIAS_GRADIENT_B;
        let (epilogue, result) = (self.descriptor.get::<u32>(matmul::EPILOGUE)?, self.result);
        let has = |bits: u32| epilogue & bits != 0;
        if has(!KNOWN)
            || has(WITH_BIAS | AUX) && (result.has_pointers || result.order == Order::Rows)
        {
            return None;
        }
        if has(WITH_BIAS) {
            let element = self
                .chosen_type(matmul::BIAS_TYPE)
                .unwrap_or(match result.element {
                    _ if self.input.is_narrow_float() => DataType::BF16,
                    DataType::I8 => DataType::F32,
                    element => element,
                });
            let count = if has(BIAS_GRADIENT_B) {
                result.columns
            } else {
                result.rows
            };
            let stride = self.descriptor.get(matmul::BIAS_STRIDE).unwrap_or(0);
            let shape = Shape::contiguous(element.bits()?, count).batched(result.batch, stride);
            let operation = if has(BIAS) { Read } else { Write };
            self.operands.add(
                "BIAS_POINTER",
                operation,
                self.descriptor.get(matmul::BIAS)?,
                shape,
            );
        }
        if has(AUX) {
            let usual = Some(result.element).filter(|_| !self.input.is_narrow_float());
            let bits = if has(RELU | RELU_GRADIENT) {
                1
            } else {
                self.chosen_type(matmul::AUX_TYPE).or(usual)?.bits()?
            };
            let pitch = self.descriptor.get::<i64>(matmul::AUX_PITCH)?;
            let pitch = u64::try_from(pitch)
                .ok()
                .filter(|&pitch| pitch >= result.rows)?;
            let shape = Shape::column_major(bits, result.rows, result.columns, pitch)
                .batched(result.batch, self.descriptor.get(matmul::AUX_STRIDE)?);
            let operation = if has(RELU_GRADIENT | GELU_GRADIENT) {
                Read
            } else {
                Write
            };
            self.operands.add(
                "EPILOGUE_AUX_POINTER",
                operation,
                self.descriptor.get(matmul::AUX)?,
                shape,
            );
        }
        Some(())
    }

    /// Adds the scales of whole matrices, and of the rows and columns of the result. Those of
    /// blocks are left out.
    fn add_scales(&mut self) {
        if !self.input.is_narrow_float() {
            return;
        }
        for (name, operation, attribute, mode) in SCALES {
            let Some(pointer @ 1..) = self.descriptor.get::<u64>(attribute) else {
                continue;
            };
            let mode = mode.and_then(|mode| self.descriptor.get::<i32>(mode));
            let count = match (mode.unwrap_or(SCALAR_SCALE), attribute) {
                (SCALAR_SCALE, _) => 1,
                (OUTER_SCALES, matmul::A_SCALE) => self.result.rows,
                (OUTER_SCALES, matmul::B_SCALE) => self.result.columns,
                _ => {
                    self.operands.incomplete = true;
                    continue;
                }
            };
            self.operands
                .add(name, operation, pointer, Shape::contiguous(32, count));
        }
    }
}
