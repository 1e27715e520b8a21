//! Lowers `array_distance`, `cosine_distance` and `inner_product`, with DataFusion's NULLs and errors.
//!
//! A distance is one operation of the IR, `measure`. Its terms are added in order, which gives
//! DataFusion's bits. Lowering reads through the cast to `DOUBLE[]` that DataFusion inserts.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{DataFusionError, ScalarValue};
use datafusion::physical_expr::expressions::Literal;
use manylane_common::ExprRef;
use manylane_kernel::vector::{ListType, Metric, NO_ANGLE, START_BITS};
use manylane_kernel::{BinaryOp, Bind, CompareOp, Other, Table, Type, Value};

use super::source::{ColumnPart, KernelInput, Source};
use super::{Lowerer, SqlValue};
use crate::leaf::{is_leaf, value_of};
use crate::not_fused::{Lowered, NotFused};
use crate::vector::column::{VectorColumn, element_of, without_widening};

/// The length that a kernel's cost assumes until a vector has been seen.
const USUAL_LEN: u32 = 256;

struct VectorOperand {
    vector: Other,
    /// A `U64`.
    len: Value,
    valid: Value,
    /// Whether it is valid and has no NULL in it.
    is_complete: Value,
}

impl Lowerer {
    pub(super) fn measure(
        &mut self,
        metric: Metric,
        arguments: &[ExprRef],
        mask: Value,
    ) -> Lowered<SqlValue> {
        for argument in arguments {
            let ty = argument.data_type(&self.schema)?;
            element_of(&ty)
                .ok_or_else(|| NotFused::no_form(format_args!("a vector of the type {ty}")))?;
        }
        if self.shallow {
            return Ok(SqlValue::new(
                self.b.column(Type::F64),
                self.always,
                DataType::Float64,
            ));
        }
        let (a, b) = (self.side(&arguments[0])?, self.side(&arguments[1])?);
        // Each metric gives the same bits either way round.
        let ((Other::Column(column), other) | (other, Other::Column(column))) =
            (a.vector, b.vector)
        else {
            return Err(NotFused::no_form("comparing two constant vectors"));
        };
        let (is_there, mut valid) = (
            self.and(a.valid, b.valid),
            self.and(a.is_complete, b.is_complete),
        );
        let differs = self.b.compare(CompareOp::Eq, a.len, b.len);
        let differs = self.not(differs);
        self.fail(
            mask,
            if metric == Metric::L2 {
                valid
            } else {
                is_there
            },
            differs,
        );
        let value = self.b.measure(metric, column, other);
        if metric == Metric::Cosine {
            let no_angle = self.b.constant(NO_ANGLE);
            let is_zero = self.b.compare(CompareOp::IeeeEq, value, no_angle);
            valid = self.and_not(valid, is_zero);
        }
        Ok(SqlValue::new(value, valid, DataType::Float64))
    }

    fn side(&mut self, expr: &ExprRef) -> Lowered<VectorOperand> {
        let mut source = self.derive(expr)?;
        let schema = self.relations[source.relation]
            .schema
            .project(&source.columns);
        let schema = schema.map_err(DataFusionError::from)?;
        match source
            .expr
            .take()
            .as_ref()
            .map(|expr| without_widening(expr, &schema))
        {
            Some(expr) if !is_leaf(expr) => {
                Err(NotFused::no_form(format_args!("the vector {expr}")))
            }
            Some(expr) if source.columns.is_empty() => self.constant_side(expr, &source.ty),
            _ if source.relation > 0 => {
                Err(NotFused::no_form("a vector from the build side of a join"))
            }
            _ => {
                source.ty = schema.field(0).data_type().clone();
                self.column_side(source)
            }
        }
    }

    fn column_side(&mut self, source: Source) -> Lowered<VectorOperand> {
        let element = element_of(&source.ty).ok_or_else(|| NotFused::no_form(&source.ty))?;
        let (observed, valid) = (self.observed(&source), self.read_validity(&source));
        let is_complete = match observed.has_nulls {
            true => self.read_part(&source, ColumnPart::Complete),
            false => self.always,
        };
        let input = KernelInput {
            source,
            part: ColumnPart::Lists(element),
        };
        let spans = *self.read.entry(input.clone()).or_insert_with(|| {
            self.inputs.push(input);
            let usual_len = if observed.len > 0 {
                observed.len
            } else {
                USUAL_LEN
            };
            self.b.lists(ListType { element, usual_len })
        });
        Ok(VectorOperand {
            vector: Other::Column(spans),
            len: self.b.binary_with(BinaryOp::Shr, spans, START_BITS.into()),
            valid,
            is_complete,
        })
    }

    /// All of it is arguments, so that searches for different vectors share a compiled kernel.
    fn constant_side(&mut self, expr: &ExprRef, ty: &DataType) -> Lowered<VectorOperand> {
        let value = match self.variant.is_running || expr.is::<Literal>() {
            true => value_of(expr)?,
            false => ScalarValue::try_from(ty)?,
        };
        let vector = VectorColumn::new(&value.to_array()?)?;
        let numbers: Vec<f64> = vector.lists().get(0).iter().collect();
        Ok(VectorOperand {
            len: Bind::argument(self, (numbers.len() as u64).into()),
            valid: Bind::argument(self, (!vector.is_null(0)).into()),
            is_complete: Bind::argument(self, vector.is_complete(0).into()),
            vector: Other::Table(Bind::table(self, &Table::new(Type::F64, numbers))),
        })
    }
}
