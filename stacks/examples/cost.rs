//! Prints the time of a warm capture at several depths: `cargo run --release --example cost`.

use std::hint::black_box;
use std::time::Instant;

const CAPTURES: u32 = 10_000;
const ROUNDS: u32 = 20;

#[inline(never)]
fn nanoseconds_at(depth: u32) -> u128 {
    if depth > 0 {
        return black_box(nanoseconds_at(black_box(depth - 1)));
    }
    let round = |_| {
        let start = Instant::now();
        for _ in 0..CAPTURES {
            black_box(gpusafe_stacks::capture());
        }
        (start.elapsed() / CAPTURES).as_nanos()
    };
    (0..ROUNDS).map(round).min().unwrap_or_default()
}

fn main() {
    for depth in [0, 10, 20, 100] {
        println!("{depth:3} calls below main: {} ns", nanoseconds_at(depth));
    }
}
