//! The arguments of a call, by the part that each plays.

/// What a parameter means. All are integers or pointers, so each takes one word.
///
/// A matrix-vector product has `x` and `y` as `B` and `C`, and their increments as `Ldb` and `Ldc`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[rustfmt::skip]
pub enum Parameter {
    Handle, MatmulDescriptor, TransA, TransB, M, N, K, Alpha, Beta, Batch, ComputeType,
    A, TypeA, Lda, StrideA, LayoutA,
    B, TypeB, Ldb, StrideB, LayoutB,
    C, TypeC, Ldc, StrideC, LayoutC,
    D, LayoutD, Workspace, WorkspaceBytes,
    X, TypeX, IncX, Y, TypeY, IncY, Output, OutputType,
    SendBuffer, ReceiveBuffer, Count, Type, Peer, Communicator,
    /// One that does not bear on the operands. It stays the last variant.
    Other,
}

/// The most parameters of any function in the table.
pub const MAX_PARAMETERS: usize = 23;

/// The arguments in the order of the signature, then zeros.
pub type Words = [u64; MAX_PARAMETERS];

pub struct Arguments {
    by_parameter: [Option<u64>; Parameter::Other as usize + 1],
    /// Sizes have 64 bits, not 32.
    wide: bool,
}

impl Arguments {
    pub fn new(signature: &[Parameter], words: &[u64], wide: bool) -> Self {
        let mut by_parameter = [None; Parameter::Other as usize + 1];
        for (&parameter, &word) in signature.iter().zip(words) {
            by_parameter[parameter as usize] = Some(word);
        }
        Self { by_parameter, wide }
    }

    pub fn has(&self, parameter: Parameter) -> bool {
        self.by_parameter[parameter as usize].is_some()
    }

    /// A pointer or a `size_t`; zero if the function has no such parameter.
    pub fn word(&self, parameter: Parameter) -> u64 {
        self.by_parameter[parameter as usize].unwrap_or(0)
    }

    /// An `int` or an enum. The upper half of its word may hold anything.
    #[expect(clippy::cast_possible_truncation)]
    pub fn int(&self, parameter: Parameter) -> Option<i32> {
        self.by_parameter[parameter as usize].map(|word| word as i32)
    }

    /// An `int`, or in a `_64` function an `int64_t`.
    pub fn integer(&self, parameter: Parameter) -> i64 {
        if self.wide {
            self.word(parameter).cast_signed()
        } else {
            self.int(parameter).map_or(0, i64::from)
        }
    }

    /// The width of those.
    pub fn integer_bits(&self) -> u64 {
        if self.wide { 64 } else { 32 }
    }

    /// An integer, unless it is negative.
    pub fn size(&self, parameter: Parameter) -> Option<u64> {
        self.integer(parameter).try_into().ok()
    }
}
