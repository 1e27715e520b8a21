//! Computes a kernel's sources from the host's columns, and cuts them into the parts that it reads.
//!
//! A kernel never sees a string. It gets a code for a key, or the result of an expression that the host has
//! computed: once for each value of a dictionary, and once for all of a build side. The host also observes
//! each morsel's NULLs and the bits that its decimals need, which decide the variant of the kernel.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, MAX_INLINE_VIEW_LEN, UInt32Array,
    downcast_primitive_array, new_null_array,
};
use datafusion::arrow::buffer::{BooleanBuffer, Buffer};
use datafusion::arrow::compute::{concat, take};
use datafusion::arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion::common::{Result, internal_err};
use manylane_common::ExprRef;
use manylane_common::batch::record_batch;
use manylane_common::encoding::decimals::{high_words, low_half_words, low_words};
use manylane_common::encoding::{PerDictionary, by_key, decimals, decode};
use manylane_common::types::is_text;
use manylane_kernel::{Column, Type};
use manylane_lower::{ColumnPart, ObservedProperties, Source, VectorColumn, element_of};

use super::{in_list, like};
use crate::upstream::unfused::correct_expr;

/// Computes the sources of one relation.
pub(crate) struct SourceEvaluator {
    schema: SchemaRef,
    /// An expression's result for each value of a dictionary and then for NULL, unless one fails.
    results: HashMap<Source, PerDictionary<Option<ArrayRef>>>,
}

impl SourceEvaluator {
    pub(crate) fn new(schema: SchemaRef) -> Self {
        Self {
            schema,
            results: HashMap::new(),
        }
    }

    /// `source` for `rows` rows, perhaps in a compact form. `column` gives a column of those rows.
    pub(crate) fn get(
        &mut self,
        source: &Source,
        rows: usize,
        column: impl Fn(usize) -> Result<ArrayRef>,
    ) -> Result<ArrayRef> {
        let Some(expr) = &source.expr else {
            return column(source.columns[0]);
        };
        let arrays = source.columns.iter().map(|&index| column(index));
        let arrays = arrays.collect::<Result<Vec<_>>>()?;
        // An outer join and the dictionary's NULL bring NULLs to any column.
        let fields = source
            .columns
            .iter()
            .map(|&index| self.schema.field(index).clone());
        let fields: Vec<_> = fields.map(|field| field.with_nullable(true)).collect();
        let schema = Arc::new(Schema::new(fields));
        if let [array] = &arrays[..]
            && let Some(values) = array.as_any_dictionary_opt().map(|d| d.values())
            && let known = self.results.entry(source.clone()).or_default()
            && known.is_worthwhile(values, rows)
        {
            // A value that fails may be one that no row has.
            let each_value = || {
                let all = concat(&[values, &new_null_array(values.data_type(), 1)])?;
                let results = evaluate(expr, &schema, &[all], values.len() + 1);
                let plain = if is_text(&source.ty) {
                    &DataType::Utf8View
                } else {
                    &source.ty
                };
                Ok(results.and_then(|results| decode(&results, plain)).ok())
            };
            if let Some(results) = known.get(values, each_value)? {
                return spread(array, results);
            }
        }
        evaluate(expr, &schema, &arrays, rows)
    }
}

fn evaluate(
    expr: &ExprRef,
    schema: &SchemaRef,
    arrays: &[ArrayRef],
    rows: usize,
) -> Result<ArrayRef> {
    let columns = arrays.iter().zip(schema.fields());
    let columns = columns.map(|(array, field)| decode(array, field.data_type()));
    let batch = record_batch(schema, columns.collect::<Result<_>>()?, rows)?;
    let plain = |expr: &ExprRef| {
        correct_expr(expr, schema)?
            .evaluate(&batch)?
            .into_array(rows)
    };
    (like::evaluate(expr, &batch).or_else(|| in_list::evaluate(expr, schema, plain)))
        .unwrap_or_else(|| plain(expr))
}

/// For each row of a dictionary array, the one of `results` for its value.
fn spread(array: &ArrayRef, results: &ArrayRef) -> Result<ArrayRef> {
    let null_stays = array.null_count() == 0 || results.is_null(results.len() - 1);
    let dictionary = array.as_any_dictionary();
    if let Some(truths) = results.as_boolean_opt().filter(|_| null_stays)
        && truths.slice(0, truths.len() - 1).null_count() == 0
    {
        let truths = by_key(array, &truths.values().iter().collect::<Vec<bool>>());
        return Ok(Arc::new(BooleanArray::new(
            pack(&truths),
            array.nulls().cloned(),
        )));
    }
    Ok(match null_stays {
        true if is_text(results.data_type()) => dictionary.with_values(results.clone()),
        true => take(results, dictionary.keys(), None)?,
        false => {
            let places: Vec<u32> = (0..results.len() as u32).collect();
            take(results, &UInt32Array::from(by_key(array, &places)), None)?
        }
    })
}

/// For each string its first eight bytes, with zeros after a shorter one.
fn prefixes(array: &ArrayRef) -> Result<Vec<u64>> {
    if let Some(values) = array
        .as_any_dictionary_opt()
        .map(|it| it.values())
        .filter(|it| it.len() <= array.len())
    {
        return Ok(by_key(array, &[prefixes(values)?, vec![0]].concat()));
    }
    let strings = decode(array, &DataType::Utf8View)?;
    let strings = strings.as_string_view();
    let prefix = |(row, &view): (usize, &u128)| match view as u32 > MAX_INLINE_VIEW_LEN
        && strings.is_valid(row)
    {
        true => (strings.value(row).as_bytes().first_chunk())
            .map_or(0, |bytes| u64::from_be_bytes(*bytes)),
        false => ((view >> 32) as u64).swap_bytes(),
    };
    Ok(strings.views().iter().enumerate().map(prefix).collect())
}

pub(crate) fn pack(truths: &[bool]) -> BooleanBuffer {
    // The product moves the low bit of each byte into the top byte, with no carries.
    let byte = |eight: &[bool; 8]| {
        (u64::from_le_bytes(eight.map(u8::from)).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8
    };
    let (eights, rest) = truths.as_chunks();
    let last = std::array::from_fn(|at| rest.get(at) == Some(&true));
    let bytes: Vec<u8> = eights.iter().chain([&last]).map(byte).collect();
    BooleanBuffer::new(Buffer::from_vec(bytes), 0, truths.len())
}

pub(crate) fn observed_properties(array: &ArrayRef) -> ObservedProperties {
    let vectors = element_of(array.data_type()).and_then(|_| VectorColumn::new(array).ok());
    let mut lens = vectors
        .iter()
        .flat_map(|all| all.lists().iter().map(|list| list.len() as u32));
    ObservedProperties {
        len: lens.find(|&len| len > 0).unwrap_or(0),
        has_nulls: array.logical_null_count() > 0
            || vectors.as_ref().is_some_and(VectorColumn::has_null_numbers),
        bits: decimals::bits(array),
    }
}

/// One part of a source, as a kernel reads it.
#[derive(Clone, Debug)]
pub(crate) enum KernelColumn {
    Values(Buffer),
    Bits(BooleanBuffer),
    AllTrue,
    Lists(VectorColumn),
}

impl KernelColumn {
    /// Any part but a string's code. Only a decimal's or a string's may be a copy.
    pub(crate) fn new(array: &ArrayRef, part: ColumnPart) -> Result<Self> {
        let vectors = || VectorColumn::new(array);
        let (whole, array, is_decimal) = (array, array.as_ref(), array.data_type().is_decimal());
        Ok(match part {
            ColumnPart::Validity => (array.logical_nulls())
                .map_or(Self::AllTrue, |nulls| Self::Bits(nulls.into_inner())),
            ColumnPart::Lists(_) => Self::Lists(vectors()?),
            ColumnPart::Complete => {
                let vectors = vectors()?;
                Self::Bits(BooleanBuffer::collect_bool(array.len(), |row| {
                    vectors.is_complete(row)
                }))
            }
            ColumnPart::High => Self::Values(high_words(array)),
            ColumnPart::Prefix => Self::Values(Buffer::from_vec(prefixes(whole)?)),
            ColumnPart::Values(Type::I32) if is_decimal => Self::Values(low_half_words(array)),
            ColumnPart::Values(_) if is_decimal => Self::Values(low_words(array)),
            ColumnPart::Values(_) => downcast_primitive_array!(
                array => Self::Values(array.values().inner().clone()),
                DataType::Boolean => Self::Bits(array.as_boolean().values().clone()),
                other => return internal_err!("a kernel cannot read {other}")
            ),
            ColumnPart::Codes | ColumnPart::KeyCodes { .. } => {
                return internal_err!("codes need their strings");
            }
        })
    }

    pub(crate) fn column(&self) -> Column<'_> {
        match self {
            Self::Values(bytes) => Column::Values(bytes),
            Self::Bits(bits) => Column::Bits {
                bytes: bits.values(),
                offset: bits.offset(),
            },
            Self::AllTrue => Column::AllTrue,
            Self::Lists(vectors) => Column::Lists(vectors.lists()),
        }
    }
}
