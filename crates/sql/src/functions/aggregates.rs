//! Corrections of DataFusion's aggregates that kernels do not compute.
//!
//! - `string_agg` and `array_agg` list `DISTINCT` values in ascending order, not in that of a hash table.
//! - A sliding frame never subtracts the rows that leave it. DataFusion does, and so gives 0 for the `bit_xor` of no
//!   values, or it refuses the frame.
//! - `string_agg` sorts its own values, so that a query may have several with different orders.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, Result, ScalarValue, plan_err};
use datafusion::config::ConfigOptions;
use datafusion::functions_aggregate::all_default_aggregate_functions;
use datafusion::functions_aggregate::bool_and_or::{bool_and_udaf, bool_or_udaf};
use datafusion::functions_aggregate::min_max::{max_udaf, min_udaf};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::type_coercion::functions::fields_with_udf;
use datafusion::logical_expr::utils::AggregateOrderSensitivity;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, Documentation, Expr, GroupsAccumulator, Signature,
    Volatility, WindowFunctionDefinition,
};

use super::calls::decoded;
use crate::corrections::Corrections;

const CORRECTED: [&str; 4] = ["bit_and", "bit_or", "bit_xor", "string_agg"];

pub(super) fn install(corrections: &mut Corrections) {
    let stock = all_default_aggregate_functions().into_iter();
    let stock = stock.filter(|one| CORRECTED.contains(&one.name()));
    let ours = stock.map(|stock| Arc::new(AggregateUDF::from(Corrected(stock))));
    corrections.aggregates.extend(ours);
    corrections.expr_rules.push(correct_call);
}

fn correct_call(mut expr: Expr, _: &DFSchema, _: &ConfigOptions) -> Result<Transformed<Expr>> {
    use WindowFunctionDefinition::AggregateUDF as Aggregate;
    match &mut expr {
        Expr::AggregateFunction(call)
            if matches!(call.func.name(), "string_agg" | "array_agg")
                && call.params.distinct
                && call.params.order_by.is_empty() =>
        {
            call.params.order_by = vec![call.params.args[0].clone().sort(true, false)];
        }
        // `min` and `max` can slide, as a frame that only grows does once DataFusion has reversed its order.
        Expr::WindowFunction(call) => {
            call.fun = match &call.fun {
                Aggregate(own) if *own == bool_and_udaf() => Aggregate(min_udaf()),
                Aggregate(own) if *own == bool_or_udaf() => Aggregate(max_udaf()),
                _ => return Ok(Transformed::no(expr)),
            }
        }
        _ => return Ok(Transformed::no(expr)),
    }
    Ok(Transformed::yes(expr))
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Corrected(Arc<AggregateUDF>);

impl AggregateUDFImpl for Corrected {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn aliases(&self) -> &[String] {
        self.0.aliases()
    }

    fn signature(&self) -> &Signature {
        static OWN: LazyLock<Signature> =
            LazyLock::new(|| Signature::user_defined(Volatility::Immutable));
        &OWN
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        if types.iter().any(|ty| decoded(ty).is_binary()) {
            return plan_err!("{} does not take BYTEA", self.name());
        }
        let field = |ty: &DataType| Arc::new(Field::new("argument", ty.clone(), true));
        let coerced = fields_with_udf(&types.iter().map(field).collect::<Vec<_>>(), &*self.0)?;
        Ok(coerced.iter().map(|one| one.data_type().clone()).collect())
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        self.0.return_type(types)
    }

    fn documentation(&self) -> Option<&Documentation> {
        self.0.documentation()
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        match self.name() {
            "string_agg" => AggregateOrderSensitivity::Beneficial,
            _ => AggregateOrderSensitivity::Insensitive,
        }
    }

    fn with_beneficial_ordering(
        self: Arc<Self>,
        _: bool,
    ) -> Result<Option<Arc<dyn AggregateUDFImpl>>> {
        Ok(Some(self))
    }

    fn state_fields(&self, arguments: StateFieldsArgs<'_>) -> Result<Vec<FieldRef>> {
        self.0.state_fields(arguments)
    }

    fn accumulator(&self, arguments: AccumulatorArgs<'_>) -> Result<Box<dyn Accumulator>> {
        self.0.accumulator(arguments)
    }

    fn groups_accumulator_supported(&self, arguments: AccumulatorArgs<'_>) -> bool {
        // Those of the bit operations ignore `DISTINCT`.
        !arguments.is_distinct && self.0.groups_accumulator_supported(arguments)
    }

    fn create_groups_accumulator(
        &self,
        arguments: AccumulatorArgs<'_>,
    ) -> Result<Box<dyn GroupsAccumulator>> {
        self.0.create_groups_accumulator(arguments)
    }

    fn create_sliding_accumulator(
        &self,
        given: AccumulatorArgs<'_>,
    ) -> Result<Box<dyn Accumulator>> {
        let (function, schema) = (self.0.clone(), given.schema.clone());
        let (exprs, fields) = (given.exprs.to_vec(), given.expr_fields.to_vec());
        let (name, return_field) = (given.name.to_owned(), given.return_field);
        let (ignore_nulls, is_distinct) = (given.ignore_nulls, given.is_distinct);
        let fresh = move || {
            function.accumulator(AccumulatorArgs {
                return_field: return_field.clone(),
                schema: &schema,
                ignore_nulls,
                order_bys: &[],
                is_reversed: false,
                name: &name,
                is_distinct,
                exprs: &exprs,
                expr_fields: &fields,
            })
        };
        Ok(Box::new(SlidingFrame {
            newer_total: fresh()?,
            fresh: Box::new(fresh),
            older: Vec::new(),
            newer: VecDeque::new(),
        }))
    }
}

/// The aggregate of a queue of rows, kept as two stacks. Each row is added a constant number of times.
struct SlidingFrame {
    fresh: Box<dyn Fn() -> Result<Box<dyn Accumulator>> + Send + Sync>,
    /// For each of the older rows, the state of those from it on. The oldest comes last.
    older: Vec<Vec<ArrayRef>>,
    /// The rows that came after those, in batches.
    newer: VecDeque<Vec<ArrayRef>>,
    newer_total: Box<dyn Accumulator>,
}

impl fmt::Debug for SlidingFrame {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (formatter.debug_struct("SlidingFrame")).finish_non_exhaustive()
    }
}

fn state_of(mut accumulator: Box<dyn Accumulator>) -> Result<Vec<ArrayRef>> {
    (accumulator.state()?.iter().map(ScalarValue::to_array)).collect()
}

impl SlidingFrame {
    /// Makes all of the newer rows older ones.
    fn turn_over(&mut self) -> Result<()> {
        while let Some(batch) = self.newer.pop_back() {
            for row in (0..batch[0].len()).rev() {
                let mut suffix = (self.fresh)()?;
                let values: Vec<_> = batch.iter().map(|column| column.slice(row, 1)).collect();
                suffix.update_batch(&values)?;
                if let Some(rest) = self.older.last() {
                    suffix.merge_batch(rest)?;
                }
                self.older.push(state_of(suffix)?);
            }
        }
        self.newer_total = (self.fresh)()?;
        Ok(())
    }

    fn total(&mut self) -> Result<Box<dyn Accumulator>> {
        // Taking an accumulator's state may empty it.
        let newer = state_of(std::mem::replace(&mut self.newer_total, (self.fresh)()?))?;
        self.newer_total.merge_batch(&newer)?;
        let mut total = (self.fresh)()?;
        for state in self.older.last().into_iter().chain([&newer]) {
            total.merge_batch(state)?;
        }
        Ok(total)
    }
}

impl Accumulator for SlidingFrame {
    fn update_batch(&mut self, columns: &[ArrayRef]) -> Result<()> {
        self.newer.push_back(columns.to_vec());
        self.newer_total.update_batch(columns)
    }

    fn retract_batch(&mut self, columns: &[ArrayRef]) -> Result<()> {
        for _ in 0..columns[0].len() {
            if self.older.is_empty() {
                self.turn_over()?;
            }
            self.older.pop();
        }
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.newer_total.merge_batch(states)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        self.total()?.state()
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        self.total()?.evaluate()
    }

    fn size(&self) -> usize {
        let older = self.older.iter().flatten();
        let older: usize = older.map(|state| state.get_array_memory_size()).sum();
        size_of_val(self) + self.newer_total.size() + older
    }
}
