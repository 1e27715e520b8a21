//! Rewrites a logical plan's expressions or scans, and keeps the nodes above them valid.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::binary::BinaryTypeCoercer;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::type_coercion::functions::fields_with_udf;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{
    Expr, ExprSchemable, LogicalPlan, ReturnFieldArgs, TableScan, Union,
};
use manylane_functions::number::Checked;

/// The columns that the expressions of `node` may read.
pub(crate) fn input_schema(node: &LogicalPlan) -> Result<DFSchema> {
    match node {
        LogicalPlan::TableScan(scan) => {
            DFSchema::try_from_qualified_schema(scan.table_name.clone(), &scan.source.schema())
        }
        _ => Ok(merge_schema(&node.inputs())),
    }
}

/// The type of `expr`. `get_type` also spells the name of each part of a call, and runs each operator on empty arrays.
pub(crate) fn data_type(expr: &Expr, schema: &DFSchema) -> Result<DataType> {
    use DataType::{Float64, Int64};
    let ty = |operand| data_type(operand, schema);
    match expr {
        Expr::ScalarFunction(call) if Checked::of(&call.func).is_some() => {
            (call.func).return_type(&[ty(&call.args[0])?, ty(&call.args[1])?])
        }
        Expr::ScalarFunction(call) => {
            let field = |argument| match argument {
                &Expr::Column(_) | &Expr::Placeholder(_) => Ok(argument.to_field(schema)?.1),
                _ => Ok(Arc::new(Field::new("", ty(argument)?, true))),
            };
            let fields = call.args.iter().map(field).collect::<Result<Vec<_>>>()?;
            let Ok(fields) = fields_with_udf(&fields, &*call.func) else {
                // It words the error.
                return expr.get_type(schema);
            };
            let literals: Vec<_> = call.args.iter().map(Expr::as_literal).collect();
            let result = call.func.return_field_from_args(ReturnFieldArgs {
                arg_fields: &fields,
                scalar_arguments: &literals,
            });
            Ok(result?.data_type().clone())
        }
        Expr::BinaryExpr(binary) => match (ty(&binary.left)?, ty(&binary.right)?) {
            (Float64, Float64 | Int64) | (Int64, Float64) if binary.op.is_numerical_operators() => {
                Ok(Float64)
            }
            (left, right) => BinaryTypeCoercer::new(&left, &binary.op, &right).get_result_type(),
        },
        Expr::Negative(operand) => ty(operand),
        Expr::Alias(alias) if !matches!(*alias.expr, Expr::Placeholder(_)) => ty(&alias.expr),
        _ => expr.get_type(schema),
    }
}

/// `node` with `rewrite` applied to each of its expressions. The nodes above still find its columns.
pub fn keeping_names(
    node: LogicalPlan,
    mut rewrite: impl FnMut(Expr) -> Result<Transformed<Expr>>,
) -> Result<Transformed<LogicalPlan>> {
    let names = NamePreserver::new(&node);
    let mut rewrite_column = |expr: Expr| {
        let name = names.save(&expr);
        Ok(rewrite(expr)?.update_data(|expr| name.restore(expr)))
    };
    node.map_expressions(|expr| match expr {
        // Each member is a column, and the set itself can have no alias.
        Expr::GroupingSet(_) => expr.map_children(&mut rewrite_column),
        _ => rewrite_column(expr),
    })
}

/// `plan`, with each scan for which `replacement` gives a plan replaced, and the schemas above it recomputed.
pub fn replace_scans(
    plan: LogicalPlan,
    mut replacement: impl FnMut(&TableScan) -> Result<Option<LogicalPlan>>,
) -> Result<Transformed<LogicalPlan>> {
    let mut has_changed = false;
    plan.transform_up_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = &node
            && let Some(new) = replacement(scan)?
        {
            has_changed = true;
            return Ok(Transformed::yes(new));
        }
        Ok(match node {
            _ if !has_changed => Transformed::no(node),
            // It would keep its old types.
            LogicalPlan::Union(union) => Transformed::yes(LogicalPlan::Union(
                Union::try_new_with_loose_types(union.inputs)?,
            )),
            _ => Transformed::yes(node.recompute_schema()?),
        })
    })
}
