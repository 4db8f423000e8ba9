//! Keeps the occupancy of the kernels that CUDA loads in place of the program's own. A program that
//! sizes its launches by occupancy would otherwise choose other sizes, and so sum in another order.

use std::collections::BTreeMap;

use gpusafe_container as container;
use gpusafe_ptx::register_cap;
use gpusafe_report::demangle;

use super::build::registers;
use super::job::Refusal;

/// Makes as many warps of each kernel in `cubin` fit as with its `original` registers, or refuses.
pub fn keep(original: &BTreeMap<String, u32>, cubin: &mut [u8]) -> Result<(), Refusal> {
    if let Some(kernel) = loser(original, &registers(cubin)?) {
        return Err(Refusal::Settled(format!(
            "checks in its PTX would lower the occupancy of {}",
            demangle(kernel)
        )));
    }
    Ok(container::raise_registers(cubin, original)?)
}

/// A kernel of which fewer warps fit than before.
fn loser<'a>(before: &'a BTreeMap<String, u32>, after: &BTreeMap<String, u32>) -> Option<&'a str> {
    let loses = |&(name, &own): &(&String, &u32)| {
        after.get(name).is_some_and(|&now| now > register_cap(own))
    };
    before.iter().find(loses).map(|(name, _)| name.as_str())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_may_gain_registers_while_as_many_warps_fit() {
        let kernels = |a, b| BTreeMap::from([("a".to_owned(), a), ("b".to_owned(), b)]);
        let before = kernels(24, 97);
        assert_eq!(loser(&before, &kernels(32, 128)), None);
        assert_eq!(loser(&before, &kernels(33, 128)), Some("a"));
        assert_eq!(loser(&before, &kernels(20, 129)), Some("b"));
    }
}
