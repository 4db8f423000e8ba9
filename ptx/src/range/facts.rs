//! Statements that hold only if the test finds certain conditions true.

use std::rc::Rc;

use super::poly::Poly;

/// More conditions than this cost the test more than the checks that they remove.
const MAX_NEEDS: usize = 128;

/// Known polynomials that the test must find not negative.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Needs(Option<Rc<[Poly]>>);

impl Needs {
    pub fn one(condition: Poly) -> Self {
        Self(Some([condition].into()))
    }

    pub fn conditions(&self) -> &[Poly] {
        self.0.as_deref().unwrap_or_default()
    }

    pub fn add(&mut self, other: &Self) {
        let own = self.conditions();
        let is_new = |condition: &&Poly| own.binary_search(condition).is_err();
        if own.is_empty() {
            self.clone_from(other);
        } else if other
            .conditions()
            .iter()
            .any(|condition| is_new(&condition))
        {
            let mut all: Vec<_> = other
                .conditions()
                .iter()
                .filter(is_new)
                .chain(own)
                .cloned()
                .collect();
            all.sort_unstable();
            *self = if all.len() > MAX_NEEDS {
                Self::one((-1).into())
            } else {
                Self(Some(all.into()))
            };
        }
    }

    pub fn and(&self, other: &Self) -> Self {
        let mut both = self.clone();
        both.add(other);
        both
    }
}

/// A polynomial that means what it says only if its needs are met.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Value {
    pub poly: Poly,
    pub needs: Needs,
}

/// A [`Value`] that is not negative.
pub type Fact = Value;

impl Value {
    /// Another polynomial with the same needs.
    pub fn with(&self, poly: Poly) -> Self {
        Self {
            poly,
            needs: self.needs.clone(),
        }
    }

    /// A polynomial that relies on this value and on `other`.
    pub fn join(&self, other: &Self, poly: Poly) -> Self {
        Self {
            poly,
            needs: self.needs.and(&other.needs),
        }
    }

    pub fn needing(mut self, needs: &Needs) -> Self {
        self.needs.add(needs);
        self
    }

    pub fn plus(&self, other: &Self) -> Self {
        self.join(other, &self.poly + &other.poly)
    }

    pub fn minus(&self, other: &Self) -> Self {
        self.join(other, &self.poly - &other.poly)
    }
}

impl From<Poly> for Value {
    fn from(poly: Poly) -> Self {
        Self {
            poly,
            needs: Needs::default(),
        }
    }
}

impl From<i64> for Value {
    fn from(constant: i64) -> Self {
        Poly::from(constant).into()
    }
}
