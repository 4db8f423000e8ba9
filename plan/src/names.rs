//! Names for the checked forms of a kernel that must share its module.
//!
//! Profilers show demangled names. A length in a mangled name may have leading zeros, which no compiler
//! writes and demanglers skip. So such a name is new to the module, and still reads as the kernel's.

const MANGLED: &str = "_Z";

/// Where the first length in the mangled `name` starts.
fn first_length(name: &str) -> Option<usize> {
    name.find(|letter: char| letter.is_ascii_digit())
        .filter(|_| name.starts_with(MANGLED))
}

/// The name of the `number`th checked form of `kernel` in its own module, from zero.
pub fn name_in_module(kernel: &str, number: usize) -> String {
    let zeros = "0".repeat(number + 1);
    match first_length(kernel) {
        Some(at) => format!("{}{zeros}{}", &kernel[..at], &kernel[at..]),
        None => format!("{MANGLED}{zeros}{}{kernel}", kernel.len()),
    }
}

/// Whether [`name_in_module`] has made `name`.
pub fn is_name_in_module(name: &str) -> bool {
    first_length(name).is_some_and(|at| name[at..].starts_with('0'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_length_changes() {
        for (kernel, second) in [
            ("_Z10blur_3x3_0Pf", "_Z0010blur_3x3_0Pf"),
            ("_ZN3cub4ScanILi0EEEvv", "_ZN003cub4ScanILi0EEEvv"),
            ("triton_0", "_Z008triton_0"),
        ] {
            assert_eq!(name_in_module(kernel, 1), second);
            assert!(is_name_in_module(second) && !is_name_in_module(kernel));
        }
    }
}
