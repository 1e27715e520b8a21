//! The macro that declares each enum of opcodes.

/// Declares an enum of opcodes with `ALL` and `name`.
macro_rules! opcodes {
    ($(#[$doc:meta])* $enum:ident { $($(#[$variant_doc:meta])* $variant:ident = $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum $enum {
            $(#[doc = concat!("`", $name, "`.")] $(#[$variant_doc])* $variant,)*
        }

        impl $enum {
            /// Every opcode of this kind.
            pub const ALL: [Self; [$($name),*].len()] = [$(Self::$variant),*];

            /// The opcode's name in printed IR.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}
pub(crate) use opcodes;
