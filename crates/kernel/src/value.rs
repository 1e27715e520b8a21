//! The name of an SSA value.

/// The result of the instruction at one position in a kernel's code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub(crate) u32);

impl Value {
    /// The position of the instruction that defines this value.
    pub const fn index(self) -> usize {
        self.0 as usize
    }
}
