//! Goes through a struct in Thrift's compact protocol without allocating for it. The parquet crate reserves room for some
//! of the lengths in such a struct before it has seen whether they can be true.

/// Parquet's own structs nest 7 deep.
const MAX_DEPTH: usize = 32;

/// The type of a field or an element that is a struct.
pub const STRUCT: u8 = 12;

/// A visitor gets this after the fields of an empty list without a type, with the count of the bytes that follow.
pub const UNTYPED_LIST: i16 = -1;

/// Takes a number of seven bits a byte from `bytes`.
#[inline]
pub fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = bytes.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(value);
        }
    }
    None
}

/// Appends what [`varint`] takes.
pub(crate) fn put_varint(mut value: u64, bytes: &mut Vec<u8>) {
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
}

pub(crate) fn signed(bytes: &mut &[u8]) -> Option<i64> {
    varint(bytes).map(|zigzag| (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
}

/// The length of the struct at the start of `bytes`, if it is whole. `visit` is given the numbers of the fields that lead
/// to each integer or boolean, with its value, and those that lead to each struct as it ends, without one.
pub fn walk(bytes: &[u8], visit: impl FnMut(&[i16], Option<i64>)) -> Option<usize> {
    let mut walker = Walker {
        rest: bytes,
        fields: Vec::new(),
        visit,
    };
    walker.value(STRUCT, 0)?;
    Some(bytes.len() - walker.rest.len())
}

struct Walker<'a, F> {
    rest: &'a [u8],
    fields: Vec<i16>,
    visit: F,
}

impl<F: FnMut(&[i16], Option<i64>)> Walker<'_, F> {
    fn skip(&mut self, len: u64) -> Option<()> {
        self.rest.split_off(..usize::try_from(len).ok()?).map(drop)
    }

    /// Each value takes a byte at least, so a list that is too long soon runs out of them.
    fn value(&mut self, kind: u8, depth: usize) -> Option<()> {
        match kind {
            _ if depth > MAX_DEPTH => return None,
            // A boolean in a list, or a byte.
            1..=3 => self.skip(1)?,
            4..=6 => {
                let value = signed(&mut self.rest)?;
                (self.visit)(&self.fields, Some(value));
            }
            7 => self.skip(8)?,
            8 => varint(&mut self.rest).and_then(|len| self.skip(len))?,
            9 | 10 => {
                let head = *self.rest.split_off_first()?;
                if head == 0 {
                    (self.visit)(
                        &[&self.fields[..], &[UNTYPED_LIST]].concat(),
                        Some(self.rest.len() as i64),
                    );
                }
                let count = match head >> 4 {
                    15 => varint(&mut self.rest)?,
                    count => count.into(),
                };
                (0..count).try_for_each(|_| self.value(head & 15, depth + 1))?;
            }
            STRUCT => self.fields(depth)?,
            13 => self.skip(16)?,
            _ => return None,
        }
        Some(())
    }

    fn fields(&mut self, depth: usize) -> Option<()> {
        let mut field: i16 = 0;
        loop {
            let head = *self.rest.split_off_first()?;
            field = match (head >> 4, head & 15) {
                (_, 0) => break,
                (0, _) => (signed(&mut self.rest)?.try_into().ok()).filter(|&field| field >= 0)?,
                (step, _) => field.checked_add(step.into())?,
            };
            self.fields.push(field);
            match head & 15 {
                // A boolean field has its value in its head.
                kind @ (1 | 2) => (self.visit)(&self.fields, Some((kind == 1).into())),
                kind => self.value(kind, depth + 1)?,
            }
            self.fields.pop();
        }
        (self.visit)(&self.fields, None);
        Some(())
    }
}
