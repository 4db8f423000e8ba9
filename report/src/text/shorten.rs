//! Names of templates, cut down to what tells them apart.

/// Names of up to so many characters stay whole.
const MAX_CHARS: usize = 160;
const GAP: &str = "...";

/// `name`, or if that is long, without its parameters and its innermost template arguments.
///
/// The outer arguments stay: in `elementwise_kernel<4, sqrt_kernel(...)...>` they name the operator.
pub(super) fn shorten(name: &str) -> String {
    let fits = |text: &str| text.chars().nth(MAX_CHARS).is_none();
    if fits(name) {
        return name.to_owned();
    }
    let name = name.replace("(anonymous namespace)::", "");
    let deeper = (2..MAX_CHARS).map(|depth| elide(&name, depth));
    let best = deeper.take_while(|text| fits(text)).last();
    let best = best.unwrap_or_else(|| elide(&name, 1));
    match fits(&best) {
        true => best,
        false => best.chars().take(MAX_CHARS - GAP.len()).collect::<String>() + GAP,
    }
}

/// `name` with a gap for all in parentheses and braces, and for templates nested beyond `depth`.
fn elide(name: &str, depth: usize) -> String {
    let (mut text, mut closers) = (String::new(), Vec::new());
    // How many brackets were open outside the one that is being left out.
    let mut outside_gap = None;
    for (at, c) in name.char_indices() {
        let before = &name[..at];
        let is_operator = before.ends_with('-') || before.trim_end_matches(c).ends_with("operator");
        let closer = match c {
            '<' if !is_operator => Some('>'),
            '(' => Some(')'),
            '{' => Some('}'),
            _ => None,
        };
        if closers.last() == Some(&c) && !(c == '>' && is_operator) {
            closers.pop();
            outside_gap.take_if(|open| *open == closers.len());
        }
        if outside_gap.is_none() {
            text.push(c);
            let is_empty = closer.is_some_and(|closer| name[at + 1..].starts_with(closer));
            if closer.is_some() && !is_empty && (c != '<' || closers.len() >= depth) {
                text += GAP;
                outside_gap = Some(closers.len());
            }
        }
        closers.extend(closer);
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_name_stays_whole() {
        let name = "void (anonymous namespace)::fill<Box<int> >(int*, int)";
        assert_eq!(shorten(name), name);
    }

    #[test]
    fn the_operator_of_a_generic_kernel_stays() {
        let lambda = "ops::(anonymous namespace)::sqrt_kernel(ops::Iterator&)::{lambda()#2}::operator()() const::{lambda(float)#1}";
        let arrays = "std::array<char*, 2ul>";
        assert_eq!(
            shorten(&format!(
                "void ops::each<4, {lambda}, {arrays}>(int, {lambda}, {arrays})"
            )),
            "void ops::each<4, ops::sqrt_kernel(...)::{...}::operator()() const::{...}, std::array<char*, 2ul>>(...)"
        );
    }

    #[test]
    fn the_innermost_arguments_go_first() {
        let sizes = "Size<128>, ".repeat(400);
        let name = format!("void run<Gemm<Tile<{sizes}int>, half>, true>(Params)");
        assert_eq!(shorten(&name), "void run<Gemm<Tile<...>, half>, true>(...)");
    }

    #[test]
    fn operators_are_no_brackets() {
        let name = "A<B<int>>::operator<<(C<int>)::D<E<int>, &F::operator->>::operator>(int)";
        assert_eq!(
            elide(name, 1),
            "A<B<...>>::operator<<(...)::D<E<...>, &F::operator->>::operator>(...)"
        );
    }

    #[test]
    fn any_other_name_is_cut() {
        for part in ["é", "<", ">", "a, "] {
            let short = shorten(&format!("f<{}", part.repeat(1000)));
            assert!(
                short.chars().count() <= MAX_CHARS && short.ends_with(GAP),
                "{short}"
            );
        }
    }
}
