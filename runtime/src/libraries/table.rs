//! The functions whose operands are checked. Each is exported under the library's own name.

use std::ffi::CStr;

use super::arguments::Parameter::{self, *};
use super::arguments::{Arguments, MAX_PARAMETERS};
use super::cublas::Types;
use super::element::DataType;
use super::entry::export;
use super::nccl::Share::{self, *};
use super::vectors::Form::{self, Axpy, Dot, Duplicate, Index, Norm, Scale, Swap};
use super::{cublas, cublas_lt, nccl, vectors};

/// What a function does with its arguments.
#[derive(Clone, Copy, Debug)]
pub enum Routine {
    /// A form of `gemm` or of `gemv`. Its signature tells which.
    Blas(Types),
    Vectors(vectors::Routine),
    Matmul,
    /// With the shares of what it sends and of what it receives.
    Collective([Share; 2]),
    GroupStart,
    GroupEnd,
}
use Routine::*;

impl Routine {
    pub fn is_nccl(self) -> bool {
        matches!(self, Collective(_) | GroupStart | GroupEnd)
    }

    /// The library's functions that tell what its handles hold.
    pub fn queries(self) -> &'static [&'static CStr] {
        match self {
            Blas(_) | Vectors(_) => cublas::QUERIES,
            Matmul => cublas_lt::QUERIES,
            Collective(_) => nccl::QUERIES,
            GroupStart | GroupEnd => &[],
        }
    }
}

#[derive(Debug)]
pub struct Function {
    pub name: &'static CStr,
    pub signature: &'static [Parameter],
    pub routine: Routine,
}

impl Function {
    /// `name` ends in a NUL.
    const fn new(name: &'static str, signature: &'static [Parameter], routine: Routine) -> Self {
        assert!(signature.len() <= MAX_PARAMETERS);
        match CStr::from_bytes_with_nul(name.as_bytes()) {
            Ok(name) => Self {
                name,
                signature,
                routine,
            },
            Err(_) => panic!("a symbol's name needs one NUL, at its end"),
        }
    }

    pub fn arguments(&self, words: &[u64]) -> Arguments {
        Arguments::new(
            self.signature,
            words,
            self.name.to_bytes().ends_with(b"_64"),
        )
    }

    /// Its name in the library's documentation.
    pub fn documented_name(&self) -> String {
        self.name.to_string_lossy().replace("_v2", "")
    }
}

pub fn by_name(name: &CStr) -> Option<&'static Function> {
    if !matches!(
        name.to_bytes(),
        [b'c', b'u', b'b', ..] | [b'n', b'c', b'c', ..]
    ) {
        return None;
    }
    FUNCTIONS
        .iter()
        .copied()
        .find(|function| function.name == name)
}

const fn blas(input: DataType, output: DataType, factors: DataType) -> Routine {
    Blas(Types {
        input,
        output,
        factors,
    })
}

const fn uniform(element: DataType) -> Routine {
    blas(element, element, element)
}

/// `scalar` is the type of its `alpha` or its result.
const fn vector(form: Form, element: DataType, scalar: DataType) -> Routine {
    Vectors(vectors::Routine {
        form,
        element,
        scalar,
    })
}

const R32: DataType = DataType::F32;
const R64: DataType = DataType::F64;
const C32: DataType = DataType::COMPLEX_F32;
const C64: DataType = DataType::COMPLEX_F64;

const HALF: Routine = uniform(DataType::F16);
const SINGLE: Routine = uniform(R32);
const DOUBLE: Routine = uniform(R64);
const COMPLEX: Routine = uniform(C32);
const DOUBLE_COMPLEX: Routine = uniform(C64);
const HSH: Routine = blas(DataType::F16, DataType::F16, DataType::F32);
const HSS: Routine = blas(DataType::F16, DataType::F32, DataType::F32);
const TST: Routine = blas(DataType::BF16, DataType::BF16, DataType::F32);
const TSS: Routine = blas(DataType::BF16, DataType::F32, DataType::F32);
/// Its parameters give all its types.
const TYPED: Routine = SINGLE;

/// Declares `FUNCTIONS`, from signatures with the functions that have them. Each in the first
/// group has a twin whose name ends in `_64`.
macro_rules! functions {
    (
        with_64 { $($wide:tt { $($twin:ident: $of_twin:expr),* $(,)? })* }
        alone { $($signature:tt { $($name:ident: $routine:expr),* $(,)? })* }
    ) => {
        static FUNCTIONS: &[&Function] = &[
            $($(functions!(@one $twin "" $wide $of_twin), functions!(@one $twin "_64" $wide $of_twin),)*)*
            $($(functions!(@one $name "" $signature $routine),)*)*
        ];
    };
    (@one $name:ident $suffix:literal $signature:tt $routine:expr) => {{
        static FUNCTION: Function = Function::new(concat!(stringify!($name), $suffix, "\0"), &$signature, $routine);
        export!(concat!(stringify!($name), $suffix), FUNCTION);
        &FUNCTION
    }};
}

functions! {
    with_64 {
        [Handle, TransA, TransB, M, N, K, Alpha, A, Lda, B, Ldb, Beta, C, Ldc] {
            cublasHgemm: HALF, cublasSgemm_v2: SINGLE, cublasDgemm_v2: DOUBLE,
            cublasCgemm_v2: COMPLEX, cublasCgemm3m: COMPLEX,
            cublasZgemm_v2: DOUBLE_COMPLEX, cublasZgemm3m: DOUBLE_COMPLEX,
        }
        [Handle, TransA, TransB, M, N, K, Alpha, A, Lda, B, Ldb, Beta, C, Ldc, Batch] {
            cublasHgemmBatched: HALF, cublasSgemmBatched: SINGLE, cublasDgemmBatched: DOUBLE,
            cublasCgemmBatched: COMPLEX, cublasCgemm3mBatched: COMPLEX, cublasZgemmBatched: DOUBLE_COMPLEX,
        }
        [Handle, TransA, TransB, M, N, K, Alpha, A, Lda, StrideA, B, Ldb, StrideB, Beta, C, Ldc, StrideC, Batch] {
            cublasHgemmStridedBatched: HALF, cublasSgemmStridedBatched: SINGLE, cublasDgemmStridedBatched: DOUBLE,
            cublasCgemmStridedBatched: COMPLEX, cublasCgemm3mStridedBatched: COMPLEX,
            cublasZgemmStridedBatched: DOUBLE_COMPLEX,
        }
        [Handle, TransA, TransB, M, N, K, Alpha, A, TypeA, Lda, B, TypeB, Ldb, Beta, C, TypeC, Ldc] {
            cublasSgemmEx: SINGLE, cublasCgemmEx: COMPLEX, cublasCgemm3mEx: COMPLEX,
        }
        [Handle, TransA, TransB, M, N, K, Alpha, A, TypeA, Lda, B, TypeB, Ldb, Beta, C, TypeC, Ldc,
            ComputeType, Other] { cublasGemmEx: TYPED }
        [Handle, TransA, TransB, M, N, K, Alpha, A, TypeA, Lda, B, TypeB, Ldb, Beta, C, TypeC, Ldc,
            Batch, ComputeType, Other] { cublasGemmBatchedEx: TYPED }
        [Handle, TransA, TransB, M, N, K, Alpha, A, TypeA, Lda, StrideA, B, TypeB, Ldb, StrideB,
            Beta, C, TypeC, Ldc, StrideC, Batch, ComputeType, Other] { cublasGemmStridedBatchedEx: TYPED }
        [Handle, TransA, M, N, Alpha, A, Lda, B, Ldb, Beta, C, Ldc] {
            cublasSgemv_v2: SINGLE, cublasDgemv_v2: DOUBLE, cublasCgemv_v2: COMPLEX, cublasZgemv_v2: DOUBLE_COMPLEX,
        }
        [Handle, TransA, M, N, Alpha, A, Lda, B, Ldb, Beta, C, Ldc, Batch] {
            cublasSgemvBatched: SINGLE, cublasDgemvBatched: DOUBLE,
            cublasCgemvBatched: COMPLEX, cublasZgemvBatched: DOUBLE_COMPLEX,
            cublasHSHgemvBatched: HSH, cublasHSSgemvBatched: HSS, cublasTSTgemvBatched: TST, cublasTSSgemvBatched: TSS,
        }
        [Handle, TransA, M, N, Alpha, A, Lda, StrideA, B, Ldb, StrideB, Beta, C, Ldc, StrideC, Batch] {
            cublasSgemvStridedBatched: SINGLE, cublasDgemvStridedBatched: DOUBLE,
            cublasCgemvStridedBatched: COMPLEX, cublasZgemvStridedBatched: DOUBLE_COMPLEX,
            cublasHSHgemvStridedBatched: HSH, cublasHSSgemvStridedBatched: HSS,
            cublasTSTgemvStridedBatched: TST, cublasTSSgemvStridedBatched: TSS,
        }
        [Handle, N, X, IncX, Y, IncY, Output] {
            cublasSdot_v2: vector(Dot, R32, R32), cublasDdot_v2: vector(Dot, R64, R64),
            cublasCdotu_v2: vector(Dot, C32, C32), cublasCdotc_v2: vector(Dot, C32, C32),
            cublasZdotu_v2: vector(Dot, C64, C64), cublasZdotc_v2: vector(Dot, C64, C64),
        }
        [Handle, N, X, TypeX, IncX, Y, TypeY, IncY, Output, OutputType, Other] {
            cublasDotEx: vector(Dot, R32, R32), cublasDotcEx: vector(Dot, R32, R32),
        }
        [Handle, N, Alpha, X, IncX, Y, IncY] {
            cublasSaxpy_v2: vector(Axpy, R32, R32), cublasDaxpy_v2: vector(Axpy, R64, R64),
            cublasCaxpy_v2: vector(Axpy, C32, C32), cublasZaxpy_v2: vector(Axpy, C64, C64),
        }
        [Handle, N, Alpha, X, IncX] {
            cublasSscal_v2: vector(Scale, R32, R32), cublasDscal_v2: vector(Scale, R64, R64),
            cublasCscal_v2: vector(Scale, C32, C32), cublasCsscal_v2: vector(Scale, C32, R32),
            cublasZscal_v2: vector(Scale, C64, C64), cublasZdscal_v2: vector(Scale, C64, R64),
        }
        [Handle, N, X, IncX, Y, IncY] {
            cublasScopy_v2: vector(Duplicate, R32, R32), cublasDcopy_v2: vector(Duplicate, R64, R64),
            cublasCcopy_v2: vector(Duplicate, C32, C32), cublasZcopy_v2: vector(Duplicate, C64, C64),
            cublasSswap_v2: vector(Swap, R32, R32), cublasDswap_v2: vector(Swap, R64, R64),
            cublasCswap_v2: vector(Swap, C32, C32), cublasZswap_v2: vector(Swap, C64, C64),
        }
        [Handle, N, X, IncX, Output] {
            cublasSnrm2_v2: vector(Norm, R32, R32), cublasDnrm2_v2: vector(Norm, R64, R64),
            cublasScnrm2_v2: vector(Norm, C32, R32), cublasDznrm2_v2: vector(Norm, C64, R64),
            cublasSasum_v2: vector(Norm, R32, R32), cublasDasum_v2: vector(Norm, R64, R64),
            cublasScasum_v2: vector(Norm, C32, R32), cublasDzasum_v2: vector(Norm, C64, R64),
            cublasIsamax_v2: vector(Index, R32, R32), cublasIdamax_v2: vector(Index, R64, R64),
            cublasIcamax_v2: vector(Index, C32, C32), cublasIzamax_v2: vector(Index, C64, C64),
            cublasIsamin_v2: vector(Index, R32, R32), cublasIdamin_v2: vector(Index, R64, R64),
            cublasIcamin_v2: vector(Index, C32, C32), cublasIzamin_v2: vector(Index, C64, C64),
        }
    }
    alone {
        [Handle, MatmulDescriptor, Alpha, A, LayoutA, B, LayoutB, Beta, C, LayoutC, D, LayoutD, Other,
            Workspace, WorkspaceBytes, Other] { cublasLtMatmul: Matmul }
        [SendBuffer, ReceiveBuffer, Count, Type, Other, Communicator, Other] {
            ncclAllReduce: Collective([One, One]), ncclReduceScatter: Collective([EachRank, One]),
        }
        [SendBuffer, ReceiveBuffer, Count, Type, Communicator, Other] {
            ncclAllGather: Collective([One, EachRank]), ncclAlltoAll: Collective([EachRank, EachRank]),
        }
        [SendBuffer, ReceiveBuffer, Count, Type, Peer, Communicator, Other] {
            ncclBroadcast: Collective([OneAtRoot, One]),
            ncclGather: Collective([One, EachRankAtRoot]), ncclScatter: Collective([EachRankAtRoot, One]),
        }
        [SendBuffer, ReceiveBuffer, Count, Type, Other, Peer, Communicator, Other] {
            ncclReduce: Collective([One, OneAtRoot]),
        }
        [SendBuffer, ReceiveBuffer, Count, Type, Other, Communicator, Other, Other] {
            ncclAllReduceConfig: Collective([One, One]), ncclReduceScatterConfig: Collective([EachRank, One]),
        }
        [SendBuffer, ReceiveBuffer, Count, Type, Communicator, Other, Other] {
            ncclAllGatherConfig: Collective([One, EachRank]), ncclAlltoAllConfig: Collective([EachRank, EachRank]),
        }
        [SendBuffer, ReceiveBuffer, Count, Type, Peer, Communicator, Other, Other] {
            ncclBroadcastConfig: Collective([OneAtRoot, One]),
            ncclGatherConfig: Collective([One, EachRankAtRoot]), ncclScatterConfig: Collective([EachRankAtRoot, One]),
        }
        [SendBuffer, ReceiveBuffer, Count, Type, Other, Peer, Communicator, Other, Other] {
            ncclReduceConfig: Collective([One, OneAtRoot]),
        }
        [SendBuffer, Count, Type, Peer, Communicator, Other] {
            ncclSend: Collective([One, Unused]), ncclBcast: Collective([OneAtRoot, OneOffRoot]),
        }
        [ReceiveBuffer, Count, Type, Peer, Communicator, Other] { ncclRecv: Collective([Unused, One]) }
        [] { ncclGroupStart: GroupStart, ncclGroupEnd: GroupEnd }
    }
}
