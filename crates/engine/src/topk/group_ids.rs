//! Numbers the groups of a grouped top-k from zero.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Int64Array};
use datafusion::arrow::compute::{cast, max, min};
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::Result;
use datafusion::physical_plan::aggregates::group_values::{GroupValues, new_group_values};
use datafusion::physical_plan::aggregates::order::GroupOrdering;
use foldhash::HashMap;
use manylane_common::ExprRef;
use manylane_common::encoding::strings::StringDictionary;
use manylane_common::encoding::{PerDictionary, decode};
use manylane_common::types::is_text;
use manylane_functions::float::NormalForm;

/// An array may have so many places for each row of the first batch.
const PLACES_PER_ROW: u64 = 32;

pub(super) enum GroupIds {
    One,
    Integers(IntegerIds),
    Strings(StringDictionary, PerDictionary<Vec<u32>>),
    /// With the keys' declared types.
    Hashed(Box<dyn GroupValues>, Vec<DataType>),
}

impl GroupIds {
    pub(super) fn new(keys: &[ExprRef], schema: &Schema) -> Result<Self> {
        let plain = |key: &ExprRef| match key.data_type(schema)? {
            DataType::Dictionary(_, values) => Ok(*values),
            ty => Ok(ty),
        };
        let types = keys.iter().map(plain).collect::<Result<Vec<_>>>()?;
        Ok(match &types[..] {
            [] => Self::One,
            [ty] if ty.is_signed_integer() => Self::Integers(IntegerIds::default()),
            [ty] if is_text(ty) => {
                Self::Strings(StringDictionary::default(), PerDictionary::default())
            }
            _ => {
                let fields = types.iter().map(|ty| Field::new("", ty.clone(), true));
                let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
                Self::Hashed(new_group_values(schema, &GroupOrdering::None)?, types)
            }
        })
    }

    /// The number of groups, and the bytes that they take.
    pub(super) fn size(&self) -> (usize, usize) {
        match self {
            Self::One => (1, 0),
            Self::Integers(ids) => (
                ids.len as usize,
                4 * ids.dense.len() + 24 * ids.others.capacity(),
            ),
            Self::Strings(strings, _) => (strings.len() + 1, strings.len_bytes()),
            Self::Hashed(groups, _) => (groups.len(), groups.size()),
        }
    }

    pub(super) fn number(&mut self, keys: Vec<ArrayRef>, rows: usize) -> Result<Vec<u32>> {
        match self {
            Self::One => Ok(vec![0; rows]),
            Self::Integers(ids) => Ok(ids.number(cast(&keys[0], &DataType::Int64)?.as_primitive())),
            Self::Strings(strings, known) => strings.insert(&keys[0], known),
            Self::Hashed(groups, types) => {
                let hashed = |(key, ty)| NormalForm::Key.apply(&decode(key, ty)?);
                let keys = keys.iter().zip(&*types).map(hashed);
                let mut numbers = Vec::with_capacity(rows);
                groups.intern(&keys.collect::<Result<Vec<_>>>()?, &mut numbers)?;
                Ok(numbers.into_iter().map(|number| number as u32).collect())
            }
        }
    }
}

/// An array for the range of the first batch's keys, if that is short, and a hash table for all others.
#[derive(Default)]
pub(super) struct IntegerIds {
    least: i64,
    /// One more than a key's number, or zero.
    dense: Vec<u32>,
    others: HashMap<Option<i64>, u32>,
    len: u32,
}

impl IntegerIds {
    fn number(&mut self, keys: &Int64Array) -> Vec<u32> {
        if self.len == 0
            && let Some((least, greatest)) = min(keys).zip(max(keys))
            && greatest.abs_diff(least) < PLACES_PER_ROW * keys.len() as u64
        {
            (self.least, self.dense) = (least, vec![0; greatest.abs_diff(least) as usize + 1]);
        }
        let mut number = |key: Option<i64>| {
            let place = key.map(|key| key.wrapping_sub(self.least) as usize);
            let known = match place.and_then(|place| self.dense.get_mut(place)) {
                Some(known) => known,
                None => self.others.entry(key).or_default(),
            };
            if *known == 0 {
                self.len += 1;
                *known = self.len;
            }
            *known - 1
        };
        match keys.null_count() {
            0 => keys.values().iter().map(|&key| number(Some(key))).collect(),
            _ => keys.iter().map(number).collect(),
        }
    }
}
