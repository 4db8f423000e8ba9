//! PTX's scalar types and state spaces.

/// How the bits of a [`Type`] are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TypeKind {
    /// `.b32` and the like.
    Bits,
    /// `.u32` and the like.
    Unsigned,
    /// `.s32` and the like.
    Signed,
    /// Any floating-point format, and anything packed: no whole number.
    Float,
    /// `.pred`.
    Predicate,
}

/// A scalar type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    /// How its bits are read.
    pub kind: TypeKind,
    /// Its width; that of both halves for a packed type.
    pub bits: u32,
}

impl Type {
    /// The type that a modifier (without its dot) names.
    pub fn parse(name: &str) -> Option<Self> {
        let (kind, bits) = match name {
            "pred" => (TypeKind::Predicate, 1),
            "e4m3" | "e5m2" => (TypeKind::Float, 8),
            "f16" | "bf16" | "e4m3x2" | "e5m2x2" => (TypeKind::Float, 16),
            "f32" | "tf32" | "f16x2" | "bf16x2" | "e4m3x4" | "e5m2x4" | "u16x2" | "s16x2" => {
                (TypeKind::Float, 32)
            }
            "f64" | "f32x2" => (TypeKind::Float, 64),
            _ => {
                let kind = match name.as_bytes().first()? {
                    b'b' => TypeKind::Bits,
                    b'u' => TypeKind::Unsigned,
                    b's' => TypeKind::Signed,
                    _ => return None,
                };
                match &name[1..] {
                    "8" => (kind, 8),
                    "16" => (kind, 16),
                    "32" => (kind, 32),
                    "64" => (kind, 64),
                    "128" => (kind, 128),
                    _ => return None,
                }
            }
        };
        Some(Self { kind, bits })
    }

    /// Its size in memory.
    pub const fn bytes(self) -> u32 {
        self.bits.div_ceil(8)
    }

    /// Whether it is untyped bits or a whole number.
    pub const fn is_integer(self) -> bool {
        matches!(
            self.kind,
            TypeKind::Bits | TypeKind::Unsigned | TypeKind::Signed
        )
    }
}

/// Where a variable lives, or what an address is relative to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StateSpace {
    /// No space named: the address says which.
    Generic,
    /// `.global`.
    Global,
    /// `.shared` and `.shared::cta`.
    Shared,
    /// `.shared::cluster`.
    SharedCluster,
    /// `.local`.
    Local,
    /// `.const`.
    Const,
    /// `.param`.
    Param,
    /// `.reg`: a parameter of a device function that is passed in a register.
    Reg,
}

impl StateSpace {
    /// The space that a modifier (without its dot) names.
    pub fn parse(name: &str) -> Option<Self> {
        Some(match name {
            "global" => Self::Global,
            "shared" | "shared::cta" => Self::Shared,
            "shared::cluster" => Self::SharedCluster,
            "local" => Self::Local,
            "const" => Self::Const,
            "param" | "param::entry" | "param::func" => Self::Param,
            "reg" => Self::Reg,
            _ => return None,
        })
    }

    /// The modifier that names it, with its dot; empty for the generic space.
    pub const fn modifier(self) -> &'static str {
        match self {
            Self::Generic => "",
            Self::Global => ".global",
            Self::Shared => ".shared",
            Self::SharedCluster => ".shared::cluster",
            Self::Local => ".local",
            Self::Const => ".const",
            Self::Param => ".param",
            Self::Reg => ".reg",
        }
    }
}
