//! How many registers a checked kernel may use and still launch wherever the original does.

/// The first PTX version in which a device function can have a cap of its own.
pub const LOCAL_MAXNREG_VERSION: (u32, u32) = (8, 8);
/// The most registers with which blocks of any size still launch.
pub const ANY_BLOCK_REGISTERS: u32 = 64;
/// Registers of one of an SM's four partitions, for each lane of a warp.
const PARTITION_REGISTERS: u32 = 512;
/// A thread's registers are handed out in multiples of this.
const GRANULE: u32 = 8;
/// With this many or fewer, registers never limit how many warps fit.
const FULL_OCCUPANCY: u32 = 32;
const MAX_REGISTERS: u32 = 255;

/// The most registers with which as many warps fit on an SM as with `original`.
pub fn register_cap(original: u32) -> u32 {
    let allocated = original
        .clamp(FULL_OCCUPANCY, MAX_REGISTERS)
        .next_multiple_of(GRANULE);
    let warps = PARTITION_REGISTERS / allocated;
    (PARTITION_REGISTERS / warps / GRANULE * GRANULE).min(MAX_REGISTERS)
}

#[cfg(test)]
mod tests {
    use super::register_cap;

    #[test]
    fn the_cap_is_the_top_of_the_occupancy_tier() {
        let caps = [0, 32, 33, 64, 65, 81, 97, 128, 129, 169, 255].map(register_cap);
        assert_eq!(caps, [32, 32, 40, 64, 72, 96, 128, 128, 168, 255, 255]);
    }
}
