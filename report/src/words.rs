//! Enums that users read and type as words, and help for those who mistype one.

/// An enum whose every value has one spelling, in text, JSON and options alike.
pub trait Keyword: Copy + 'static {
    /// Every value.
    const ALL: &[Self];

    /// The spelling of this value.
    fn word(self) -> &'static str;

    /// The value spelled `word`, in any case and with `_` allowed for `-`.
    fn from_word(word: &str) -> Option<Self> {
        let word = word.to_ascii_lowercase().replace('_', "-");
        Self::ALL.iter().copied().find(|value| value.word() == word)
    }

    /// The spellings of all values.
    fn words() -> impl Iterator<Item = &'static str> {
        Self::ALL.iter().map(|value| value.word())
    }
}

/// Defines an enum that implements [`Keyword`], `Display` and serde's traits from one list.
#[macro_export]
macro_rules! keywords {
    ($(#[$meta:meta])* $name:ident { $($(#[$vmeta:meta])* $variant:ident = $word:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        pub enum $name { $($(#[$vmeta])* #[serde(rename = $word)] $variant,)* }

        impl $crate::Keyword for $name {
            const ALL: &[Self] = &[$(Self::$variant),*];

            fn word(self) -> &'static str {
                match self { $(Self::$variant => $word,)* }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                formatter.pad($crate::Keyword::word(*self))
            }
        }
    };
}

/// The one of `known` that `typed` most likely stands for.
pub fn nearest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    const LONGEST_COMPARED: usize = 64;
    let typed: String = typed.chars().take(LONGEST_COMPARED).collect();
    let typed = typed.to_lowercase().replace('_', "-");
    let likeness = |word: &str| strsim::sorensen_dice(&typed, word) + strsim::jaro(&typed, word);
    known
        .into_iter()
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}
