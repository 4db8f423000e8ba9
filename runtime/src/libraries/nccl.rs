//! The buffers of NCCL's collectives, sends and receives.

use std::ffi::CStr;

use gpusafe_report::Operation::{Read, Write};

use super::arguments::Arguments;
use super::arguments::Parameter::*;
use super::operand::{Operands, Shape};

pub const QUERIES: &[&CStr] = &[c"ncclCommCount", c"ncclCommUserRank"];

/// Bits in an element, by `ncclDataType_t`.
const ELEMENT_BITS: [u64; 12] = [8, 8, 32, 32, 64, 64, 16, 32, 64, 16, 8, 8];

/// How many times the call's count of elements a buffer holds.
#[derive(Clone, Copy, Debug)]
pub enum Share {
    Unused,
    One,
    EachRank,
    OneAtRoot,
    EachRankAtRoot,
    /// The one buffer of a broadcast in place, as it is written.
    OneOffRoot,
}

/// None for arguments that NCCL rejects or that gpusafe does not understand.
///
/// # Safety
/// `arguments` are those of a call into the library whose [`QUERIES`] are at `queries`.
pub unsafe fn operands(
    shares: [Share; 2],
    arguments: &Arguments,
    queries: &[usize],
) -> Option<Operands> {
    type Query = unsafe extern "C" fn(u64, &mut i32) -> i32;
    let communicator = Some(arguments.word(Communicator)).filter(|&handle| handle != 0)?;
    let ask = |query: usize| {
        let (query, mut answer) = (*queries.get(query)?, 0);
        // SAFETY: the caller's promise. Both functions have this signature.
        let status =
            unsafe { std::mem::transmute::<usize, Query>(query)(communicator, &mut answer) };
        (status == 0).then_some(answer)
    };
    buffers(shares, arguments, ask(0)?, ask(1)?)
}

fn buffers(
    [send, receive]: [Share; 2],
    arguments: &Arguments,
    ranks: i32,
    rank: i32,
) -> Option<Operands> {
    let bits = *ELEMENT_BITS.get(usize::try_from(arguments.int(Type)?).ok()?)?;
    let peer = arguments.int(Peer);
    if peer.is_some_and(|peer| !(0..ranks).contains(&peer)) {
        return None;
    }
    let (is_root, ranks) = (peer == Some(rank), u64::try_from(ranks).ok()?);
    let shape = |share| {
        let times = match share {
            Share::One => 1,
            Share::EachRank => ranks,
            Share::OneAtRoot if is_root => 1,
            Share::EachRankAtRoot if is_root => ranks,
            Share::OneOffRoot if !is_root => 1,
            _ => 0,
        };
        Shape::contiguous(bits, arguments.word(Count).saturating_mul(times))
    };
    let (source, target) = match receive {
        Share::OneOffRoot => ("buff", ("buff", SendBuffer)),
        _ => ("sendbuff", ("recvbuff", ReceiveBuffer)),
    };
    let mut operands = Operands::default();
    operands.add(source, Read, arguments.word(SendBuffer), shape(send));
    operands.add(target.0, Write, arguments.word(target.1), shape(receive));
    Some(operands)
}

#[cfg(test)]
mod tests {
    use super::super::table::{self, Routine};
    use super::*;

    /// The buffers of rank 1 of 4, for a count of 10.
    fn lengths(name: &CStr, element: u64, peer: u64) -> String {
        let function = table::by_name(name).unwrap();
        let word = |parameter: &_| match parameter {
            Count => 10,
            Type => element,
            Peer => peer,
            _ => 0,
        };
        let words: Vec<_> = function.signature.iter().map(word).collect();
        let Routine::Collective(shares) = function.routine else {
            panic!("{name:?}")
        };
        let operands = buffers(shares, &function.arguments(&words), 4, 1);
        operands.map_or("rejected".into(), |operands| operands.lengths())
    }

    #[test]
    fn some_buffers_are_only_the_roots() {
        const FLOAT: u64 = 7;
        let both = "sendbuff=40 recvbuff=40";
        for (name, at_root, elsewhere) in [
            (c"ncclAllReduce", both, None),
            (c"ncclAllGather", "sendbuff=40 recvbuff=160", None),
            (c"ncclReduceScatter", "sendbuff=160 recvbuff=40", None),
            (c"ncclAlltoAll", "sendbuff=160 recvbuff=160", None),
            (c"ncclSend", "sendbuff=40", None),
            (c"ncclRecv", "recvbuff=40", None),
            (c"ncclBcast", "buff=40", None),
            (c"ncclBroadcast", both, Some("recvbuff=40")),
            (c"ncclReduce", both, Some("sendbuff=40")),
            (
                c"ncclGather",
                "sendbuff=40 recvbuff=160",
                Some("sendbuff=40"),
            ),
            (
                c"ncclScatter",
                "sendbuff=160 recvbuff=40",
                Some("recvbuff=40"),
            ),
        ] {
            assert_eq!(lengths(name, FLOAT, 1), at_root, "{name:?}");
            assert_eq!(
                lengths(name, FLOAT, 3),
                elsewhere.unwrap_or(at_root),
                "{name:?}"
            );
        }
    }

    #[test]
    fn an_unknown_type_or_rank_is_left_to_the_library() {
        assert_eq!(lengths(c"ncclSend", 12, 0), "rejected");
        assert_eq!(lengths(c"ncclSend", 0, 4), "rejected");
    }
}
