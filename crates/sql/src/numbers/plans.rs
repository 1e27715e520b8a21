//! Settles the types of a plan's columns, from its leaves up, and keeps track of the weak ones.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema, DFSchemaRef, Result};
use datafusion::logical_expr::{
    Cast, DdlStatement, Distinct, Expr, ExprSchemable, LogicalPlan, Projection, Subquery, Union,
    Values,
};

use super::numerics::is_numeric;
use super::operand::{Operand, Purpose, WEAK, common_type, unify};
use super::recursion::WorkTable;
use crate::rewrite::{input_schema, keeping_names};
use crate::subqueries::{Materialized, is_set_operation};

/// The type to which DataFusion casts the decimals and floats in one column of `VALUES`.
const MIXED_VALUES: DataType = DataType::Decimal128(30, 15);

/// `plan`, with the types that its numbers will have when it runs.
pub fn settle_numbers(plan: LogicalPlan) -> Result<LogicalPlan> {
    Settler::default().plan(plan)?.plain()
}

/// The plan of a view as its readers see it, with a decimal for each column that owes its fraction to literals.
pub fn with_exact_columns(view: LogicalPlan) -> Result<LogicalPlan> {
    Ok(Settler::default().plan(view)?.plan)
}

/// The columns that an expression may read.
#[derive(Clone)]
pub(super) struct Scope {
    pub schema: DFSchemaRef,
    pub marked: HashSet<Column>,
    /// The plan that gives them, if they are the input of an aggregate or a window.
    pub input: Option<Arc<LogicalPlan>>,
}

#[derive(Default)]
pub(super) struct Settler {
    /// One for each enclosing query, the innermost last.
    pub outer: Vec<Scope>,
    /// The scalar subqueries whose column is marked.
    pub numeric_subqueries: Vec<Arc<LogicalPlan>>,
    /// One for each enclosing recursive query, the innermost last.
    pub work_tables: Vec<WorkTable>,
}

/// A plan, and its marked columns: the weak decimals, and the integers that are [numeric](super::numerics).
pub(super) struct Settled {
    pub plan: LogicalPlan,
    marked: HashSet<Column>,
}

impl Settled {
    pub fn columns(&self) -> Vec<Operand> {
        let operand = |(column, field): (Column, &FieldRef)| {
            let is_weak = self.marked.contains(&column) && field.data_type().is_decimal();
            Operand::new(Expr::Column(column), is_weak)
        };
        let schema = self.plan.schema();
        (schema
            .columns()
            .into_iter()
            .zip(schema.fields())
            .map(operand))
        .collect()
    }

    /// Whether each column is marked.
    pub fn flags(&self) -> Vec<bool> {
        let columns = self.plan.schema().columns();
        columns
            .iter()
            .map(|column| self.marked.contains(column))
            .collect()
    }

    /// Those of the columns of `plan` are weak whose flags are set.
    pub fn by_position(plan: LogicalPlan, flags: impl IntoIterator<Item = bool>) -> Self {
        let columns = plan.schema().columns().into_iter().zip(flags);
        let marked = columns.filter_map(|(column, is_weak)| is_weak.then_some(column));
        Self {
            marked: marked.collect(),
            plan,
        }
    }

    /// With a `DOUBLE` for each weak column.
    pub fn plain(self) -> Result<LogicalPlan> {
        if self.marked.is_empty() {
            return Ok(self.plan);
        }
        let double = |column: Operand| column.is_weak.then_some(DataType::Float64);
        let types: Vec<_> = self.columns().into_iter().map(double).collect();
        self.convert(&types)
    }

    /// Like [`plain`](Self::plain), but a statement that reads it gets the weak columns back.
    fn into_view(self) -> Result<LogicalPlan> {
        let columns = self.columns();
        if !columns.iter().any(|column| column.is_weak) {
            return Ok(self.plan);
        }
        let double = |(own, name): (Operand, Column)| match own.is_weak {
            true => {
                let field = Field::new(WEAK, DataType::Float64, true).into();
                let expr = Box::new(own.expr);
                Expr::Cast(Cast { expr, field }).alias_qualified(name.relation, name.name)
            }
            false => own.expr,
        };
        let exprs = columns.into_iter().zip(self.plan.schema().columns());
        Projection::try_new(exprs.map(double).collect(), Arc::new(self.plan))
            .map(LogicalPlan::Projection)
    }

    /// With these `types`, where there are any.
    pub fn convert(self, types: &[Option<DataType>]) -> Result<LogicalPlan> {
        let (schema, columns) = (self.plan.schema().clone(), self.columns());
        let changes = |at: usize| {
            let ty = types.get(at)?.as_ref()?;
            (ty != schema.field(at).data_type()).then_some(ty)
        };
        if !(0..columns.len()).any(|at| changes(at).is_some()) {
            return Ok(self.plan);
        }
        let (exprs, input) = match self.plan {
            LogicalPlan::Distinct(Distinct::All(input)) => {
                let (plan, marked) = (Arc::unwrap_or_clone(input), self.marked);
                let input = Self { plan, marked }.convert(types)?;
                return Ok(LogicalPlan::Distinct(Distinct::All(Arc::new(input))));
            }
            LogicalPlan::Projection(Projection { expr, input, .. }) => (expr, input),
            plan => (schema.iter().map(Expr::from).collect(), Arc::new(plan)),
        };
        let convert = |(at, expr): (usize, Expr)| {
            let Some(ty) = changes(at) else { return expr };
            let (table, field) = schema.qualified_field(at);
            let expr =
                Operand::new(expr.unalias(), columns[at].is_weak).convert(ty, input.schema());
            expr.alias_qualified(table.cloned(), field.name())
        };
        let exprs = exprs.into_iter().enumerate().map(convert).collect();
        Ok(LogicalPlan::Projection(Projection::try_new(exprs, input)?))
    }
}

fn is_lateral(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::SubqueryAlias(alias) => is_lateral(&alias.input),
        LogicalPlan::Projection(projection) => is_lateral(&projection.input),
        plan => matches!(plan, LogicalPlan::Subquery(_)),
    }
}

impl Settler {
    pub(super) fn plan(&mut self, plan: LogicalPlan) -> Result<Settled> {
        use LogicalPlan as P;
        let plan = match plan {
            P::RecursiveQuery(query) => return self.recursive(query),
            P::TableScan(scan) if let Some(settled) = self.work_table(&scan)? => {
                return Ok(settled);
            }
            plan => plan,
        };
        let is_materialized = Materialized::of(&plan).is_some();
        let before: Vec<_> = (plan.inputs().iter().map(|own| own.schema().clone())).collect();
        let is_join = matches!(plan, P::Join(_));
        let is_set = matches!(&plan, P::Join(join) if is_set_operation(join));
        let mut inputs: Vec<Settled> = Vec::new();
        let shell = plan.map_children(|input| {
            let depth = self.outer.len();
            if let Some(left) = inputs.first().filter(|_| is_join && is_lateral(&input)) {
                let (schema, marked) = (left.plan.schema().clone(), left.marked.clone());
                self.outer.push(Scope {
                    schema,
                    marked,
                    input: None,
                });
            }
            inputs.push(self.plan(input)?);
            self.outer.truncate(depth);
            Ok(Transformed::yes(P::default()))
        })?;
        let (mut marked, mut flags, mut plans) = (HashSet::new(), Vec::new(), Vec::new());
        match shell.data {
            P::Union(union) => return unite(inputs, union.schema),
            P::Values(values) => return self.values(values),
            P::Join(_) if is_set => {
                let united = in_common_types(inputs)?;
                let left = united.plans[0]
                    .schema()
                    .columns()
                    .into_iter()
                    .zip(united.flags);
                marked.extend(left.filter_map(|(column, is_marked)| is_marked.then_some(column)));
                plans = united.plans;
            }
            // Its table has been given its types.
            P::Dml(_) => {
                for (input, schema) in inputs.into_iter().zip(&before) {
                    let types = schema
                        .fields()
                        .iter()
                        .map(|field| field.data_type().clone());
                    plans.push(input.convert(&types.map(Some).collect::<Vec<_>>())?);
                }
            }
            P::Ddl(DdlStatement::CreateView(_)) => plans.push(inputs.remove(0).into_view()?),
            P::Copy(_)
            | P::Ddl(_)
            | P::Statement(_)
            | P::Explain(_)
            | P::Analyze(_)
            | P::Extension(_)
                if !is_materialized =>
            {
                plans = inputs
                    .into_iter()
                    .map(Settled::plain)
                    .collect::<Result<_>>()?;
            }
            _ => {
                for input in inputs {
                    flags.extend(input.flags());
                    marked.extend(input.marked);
                    plans.push(input.plan);
                }
            }
        }
        let has_new_types = (plans.iter().zip(&before)).any(|(own, old)| own.schema() != old);
        let mut plans = plans.into_iter();
        let next = |_| Ok(Transformed::yes(plans.next().unwrap_or_default()));
        let node = shell.data.map_children(next)?.data;
        let settled = self.node(node, marked, has_new_types)?;
        Ok(match settled.plan {
            plan @ P::SubqueryAlias(_) => Settled::by_position(plan, flags),
            _ => settled,
        })
    }

    /// Settles the expressions of `node`, whose inputs have these `marked` columns.
    fn node(
        &mut self,
        node: LogicalPlan,
        marked: HashSet<Column>,
        is_stale: bool,
    ) -> Result<Settled> {
        use LogicalPlan as P;
        let (schema, before) = (Arc::new(input_schema(&node)?), node.expressions());
        let input = match &node {
            P::Aggregate(own) => Some(own.input.clone()),
            P::Window(own) => Some(own.input.clone()),
            _ => None,
        };
        let scope = Scope {
            schema,
            marked,
            input,
        };
        let gives_columns = matches!(
            node,
            P::Projection(_) | P::Aggregate(_) | P::Window(_) | P::Distinct(_)
        );
        let mut marked = match node {
            P::Projection(_) | P::Aggregate(_) => HashSet::new(),
            _ => scope.marked.clone(),
        };
        let mut node = match node {
            P::Unnest(_) | P::Statement(_) => node,
            P::Join(mut join) => {
                for (left, right) in &mut join.on {
                    let keys = [&mut *left, &mut *right].map(std::mem::take);
                    let keys = keys.into_iter().map(|key| self.expr(key, &scope));
                    let keys = keys.collect::<Result<_>>()?;
                    let mut keys = unify(keys, Purpose::Comparison, &scope.schema).0;
                    (*right, *left) = (keys.remove(1), keys.remove(0));
                }
                let filter = join.filter.map(|filter| self.expr(filter, &scope));
                join.filter = filter.transpose()?.map(Operand::plain);
                P::Join(join)
            }
            node => {
                let is_sort = matches!(node, P::Sort(_));
                let settle = |expr: Expr| {
                    let name = gives_columns.then(|| expr.qualified_name());
                    let operand = self.expr(expr, &scope)?.into_column();
                    let is_whole = || {
                        operand
                            .number_type(&scope.schema)
                            .is_some_and(|ty| ty.is_integer())
                    };
                    let is_numeric = || {
                        is_numeric(&operand.expr, &scope, &self.numeric_subqueries) && is_whole()
                    };
                    if !(gives_columns || is_sort) || !(operand.is_weak || is_numeric()) {
                        return Ok(Transformed::yes(operand.plain()));
                    }
                    marked.extend(name.map(|(table, name)| Column::new(table, name)));
                    Ok(Transformed::yes(operand.expr))
                };
                keeping_names(node, settle)?.data
            }
        };
        if let P::Subquery(subquery) = &mut node {
            self.retype_outer_columns(subquery);
        }
        let plan = match is_stale || node.expressions() != before {
            true => node.recompute_schema()?,
            false => node,
        };
        marked.retain(|column| plan.schema().has_column(column));
        Ok(Settled { plan, marked })
    }

    pub(super) fn retype_outer_columns(&self, subquery: &mut Subquery) {
        for column in &mut subquery.outer_ref_columns {
            *column = self.outer_column(std::mem::take(column)).expr;
        }
    }

    fn values(&mut self, Values { schema, mut values }: Values) -> Result<Settled> {
        let scope = Scope {
            schema: Arc::new(DFSchema::empty()),
            marked: HashSet::new(),
            input: None,
        };
        let (mut fields, mut flags) = (Vec::new(), Vec::new());
        for (at, (table, field)) in schema.iter().enumerate() {
            let cells = values.iter_mut().map(|row| std::mem::take(&mut row[at]));
            let cells = without_mixed_casts(cells.collect(), &scope.schema);
            let cells = cells.into_iter().map(|cell| self.expr(cell, &scope));
            let (cells, is_weak) = unify(
                cells.collect::<Result<_>>()?,
                Purpose::Choice,
                &scope.schema,
            );
            let mut field = field.clone();
            if let Some(ty) = cells
                .first()
                .and_then(|cell| cell.get_type(&scope.schema).ok())
                && ty.is_numeric()
                && field.data_type().is_numeric()
            {
                field = Arc::new((*field).clone().with_data_type(ty));
            }
            (values.iter_mut().zip(cells)).for_each(|(row, cell)| row[at] = cell);
            fields.push((table.cloned(), field));
            flags.push(is_weak);
        }
        let schema = DFSchema::new_with_metadata(fields, schema.metadata().clone())?.into();
        let plan = LogicalPlan::Values(Values { schema, values });
        Ok(Settled::by_position(plan, flags))
    }
}

/// The `cells` of a column as they were written, if DataFusion has cast them since they mix decimals and floats.
fn without_mixed_casts(cells: Vec<Expr>, schema: &DFSchema) -> Vec<Expr> {
    fn written(cell: &Expr) -> &Expr {
        match cell {
            Expr::Cast(cast) if *cast.field.data_type() == MIXED_VALUES => &cast.expr,
            cell => cell,
        }
    }
    let has = |test: fn(&DataType) -> bool| {
        let mut cast = cells.iter().filter(|cell| written(cell) != *cell);
        cast.any(|cell| written(cell).get_type(schema).is_ok_and(|ty| test(&ty)))
    };
    match has(DataType::is_decimal) && has(DataType::is_floating) {
        true => cells.iter().map(written).cloned().collect(),
        false => cells,
    }
}

/// The sides of a set operation, and for each column the type that they now share, if any, and whether it is marked.
struct United {
    plans: Vec<LogicalPlan>,
    types: Vec<Option<DataType>>,
    flags: Vec<bool>,
}

fn in_common_types(inputs: Vec<Settled>) -> Result<United> {
    let columns: Vec<_> = inputs.iter().map(Settled::columns).collect();
    let marks: Vec<_> = inputs.iter().map(Settled::flags).collect();
    let common = |at: usize| {
        let typed = inputs.iter().zip(&columns).map(|(input, columns)| {
            let column = columns.get(at)?;
            Some((column, column.number_type(input.plan.schema())?))
        });
        let (ty, is_weak) = common_type(&typed.collect::<Option<Vec<_>>>()?, Purpose::Choice)?;
        let is_numeric = ty.is_integer() && marks.iter().any(|flags| flags[at]);
        Some((Some(ty), is_weak || is_numeric))
    };
    let common = (0..columns[0].len()).map(|at| common(at).unwrap_or_default());
    let (types, flags): (Vec<_>, Vec<_>) = common.unzip();
    let convert = |(input, columns): (Settled, Vec<Operand>)| {
        let own = |(ty, column): (&Option<DataType>, Operand)| {
            ty.clone().or(column.is_weak.then_some(DataType::Float64))
        };
        input.convert(&types.iter().zip(columns).map(own).collect::<Vec<_>>())
    };
    let plans = inputs.into_iter().zip(columns).map(convert);
    let plans = plans.collect::<Result<_>>()?;
    Ok(United {
        plans,
        types,
        flags,
    })
}

/// The union of `inputs`, which had the columns of `schema`.
fn unite(inputs: Vec<Settled>, schema: DFSchemaRef) -> Result<Settled> {
    let United {
        plans,
        types,
        flags,
    } = in_common_types(inputs)?;
    let inputs = plans.into_iter().map(Arc::new).collect();
    let field = |((table, field), ty): ((Option<&_>, &FieldRef), Option<DataType>)| {
        let ty = ty.unwrap_or(field.data_type().clone());
        (
            table.cloned(),
            Arc::new((**field).clone().with_data_type(ty)),
        )
    };
    let fields = schema.iter().zip(types).map(field).collect();
    let schema = DFSchema::new_with_metadata(fields, schema.metadata().clone())?.into();
    let plan = LogicalPlan::Union(Union { inputs, schema });
    Ok(Settled::by_position(plan, flags))
}
