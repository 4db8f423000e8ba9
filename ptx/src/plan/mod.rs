//! Decisions: what each check compares, and where it goes. Nothing here writes PTX.

mod arguments;
mod check;
mod dominated;
mod effect;
mod fetches;
mod finality;
mod fusion;
mod polling;
mod registers;
mod schedule;
mod subject;
mod unwritten;

pub use arguments::Arguments;
pub use check::{Check, Treatment};
pub use dominated::dominated;
pub use fetches::Fetches;
pub use finality::Finality;
pub use fusion::Products;
pub use registers::{ANY_BLOCK_REGISTERS, LOCAL_MAXNREG_VERSION, register_cap};
pub use schedule::{Placement, Segment, schedule};
pub use subject::Subject;
pub use unwritten::{Watch, Watches, batch_ends};
