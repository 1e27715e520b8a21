//! Takes a tree of joins apart into its relations and the conditions between them.
//!
//! Inner joins come apart wholly. Of an outer, semi, anti or mark join only the preserved side does, and the other
//! becomes a *dependent* relation, which can be joined to any set that has the relations that its condition reads.
//! Every column has one number throughout, which expressions use as its index.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Schema};
use datafusion::common::{JoinSide, JoinType, NullEquality, Result};
use datafusion::physical_expr::expressions::{CastExpr, Column};
use datafusion::physical_expr::split_conjunction;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::utils::JoinFilter;
use datafusion::physical_plan::joins::{CrossJoinExec, HashJoinExec, NestedLoopJoinExec};
use datafusion::physical_plan::projection::ProjectionExec;
use manylane_common::{ExprRef, Plan};

use crate::optimizer::isolate::check_shape;
use crate::plan::{cannot_fail, map_columns};

/// A bit for each relation.
pub(super) type RelationSet = u64;

pub(super) fn members(set: RelationSet) -> impl Iterator<Item = usize> {
    let rest = |set: &u64| Some(set & (set - 1)).filter(|&rest| rest != 0);
    std::iter::successors((set != 0).then_some(set), rest).map(|set| set.trailing_zeros() as usize)
}

/// Any of DataFusion's joins that a hash join or a nested loop runs.
pub(super) struct AnyJoin<'a> {
    pub sides: [&'a Plan; 2],
    pub kind: JoinType,
    pub on: &'a [(ExprRef, ExprRef)],
    pub residual: Option<&'a JoinFilter>,
    pub projection: Option<&'a [usize]>,
    pub null_equality: NullEquality,
    pub is_null_aware: bool,
}

impl<'a> AnyJoin<'a> {
    pub(super) fn of(plan: &'a Plan) -> Option<Self> {
        let cross = Self {
            sides: plan.children().try_into().ok()?,
            kind: JoinType::Inner,
            on: &[],
            residual: None,
            projection: None,
            null_equality: NullEquality::NullEqualsNothing,
            is_null_aware: false,
        };
        if let Some(join) = plan.downcast_ref::<HashJoinExec>() {
            Some(Self {
                kind: *join.join_type(),
                on: join.on(),
                residual: join.filter(),
                projection: join.projection.as_deref(),
                null_equality: join.null_equality(),
                is_null_aware: join.null_aware,
                ..cross
            })
        } else if let Some(join) = plan.downcast_ref::<NestedLoopJoinExec>() {
            Some(Self {
                kind: *join.join_type(),
                residual: join.filter(),
                projection: join.projection().as_deref(),
                ..cross
            })
        } else {
            plan.is::<CrossJoinExec>().then_some(cross)
        }
    }

    /// Whether it can come apart. The `=` of nested keys is not that of a filter, which a key may become.
    fn is_free(&self) -> bool {
        let is_plain = |key: &ExprRef, side: &Plan| {
            is_copy(key, &side.schema())
                && key
                    .data_type(&side.schema())
                    .is_ok_and(|ty| !ty.is_nested())
        };
        self.kind != JoinType::Full
            && (self.kind != JoinType::Inner
                || self.null_equality == NullEquality::NullEqualsNothing)
            && (self.on.iter()).all(|(left, right)| {
                is_plain(left, self.sides[0]) && is_plain(right, self.sides[1])
            })
            && self.residual.is_none_or(|it| is_movable(it.expression()))
    }
}

/// Whether `expr` is a column, perhaps in a wider type.
fn is_copy(expr: &ExprRef, schema: &Schema) -> bool {
    match expr.downcast_ref::<CastExpr>() {
        Some(cast) => cast.expr().is::<Column>() && cannot_fail(expr, schema),
        None => expr.is::<Column>(),
    }
}

fn is_movable(expr: &ExprRef) -> bool {
    check_shape(expr).is_ok() && !is_volatile(expr)
}

/// Whether `plan` is a join that can come apart, perhaps below filters and projections that can move.
pub(super) fn has_free_join(mut plan: &Plan) -> bool {
    loop {
        let passes = if let Some(filter) = plan.downcast_ref::<FilterExec>() {
            is_movable(filter.predicate())
        } else if let Some(projection) = plan.downcast_ref::<ProjectionExec>() {
            let schema = projection.input().schema();
            projection
                .expr()
                .iter()
                .all(|item| is_copy(&item.expr, &schema))
        } else {
            return plan.fetch().is_none() && AnyJoin::of(plan).is_some_and(|join| join.is_free());
        };
        if !passes || plan.fetch().is_some() {
            return false;
        }
        plan = plan.children()[0];
    }
}

pub(super) struct Relation {
    pub plan: Plan,
    /// The number of its first column.
    pub first_column: usize,
    pub dependence: Option<Dependence>,
}

/// How a dependent relation is joined, as the right side.
pub(super) struct Dependence {
    pub kind: JoinType,
    /// The left side must have these.
    pub required: RelationSet,
    pub on: Vec<(ExprRef, ExprRef)>,
    pub residual: Option<ExprRef>,
    pub null_equality: NullEquality,
    pub is_null_aware: bool,
    /// The column that a mark join adds.
    pub mark: Option<usize>,
}

/// An expression on the columns of one relation.
#[derive(Clone)]
pub(super) struct Key {
    pub relation: usize,
    pub expr: ExprRef,
}

pub(super) struct Condition {
    pub expr: ExprRef,
    /// It is applied once these are joined. One that can fail waits for all that it was written above, so that it
    /// sees no row that it would not have seen.
    pub relations: RelationSet,
}

#[derive(Default)]
pub(super) struct JoinGraph {
    pub relations: Vec<Relation>,
    /// Each column, and its relation.
    pub fields: Vec<FieldRef>,
    owners: Vec<usize>,
    /// Equivalence classes of keys, which have at most one of each relation and none of a dependent one.
    pub classes: Vec<Vec<Key>>,
    /// The equalities that fit no class.
    pub equalities: Vec<[Key; 2]>,
    /// In the order in which they were to be applied.
    pub conditions: Vec<Condition>,
}

/// Plans a relation on its own.
type Optimize<'a> = &'a mut dyn FnMut(&Plan) -> Result<Plan>;

impl JoinGraph {
    /// The graph of `plan`, and its output.
    pub(super) fn of(plan: &Plan, optimize: Optimize<'_>) -> Result<(Self, Vec<ExprRef>)> {
        let mut graph = Self::default();
        let (output, _) = graph.add(plan, RelationSet::BITS as usize, optimize)?;
        Ok((graph, output))
    }

    pub(super) fn relations_of(&self, expr: &ExprRef) -> RelationSet {
        (collect_columns(expr).iter()).fold(0, |set, column| set | 1 << self.owners[column.index()])
    }

    /// Adds `plan` as no more than `room` relations. Gives its output, and those.
    fn add(
        &mut self,
        plan: &Plan,
        room: usize,
        optimize: Optimize<'_>,
    ) -> Result<(Vec<ExprRef>, RelationSet)> {
        if room < 2 || !has_free_join(plan) {
            return self.add_relation(plan, optimize);
        }
        let Some(join) = AnyJoin::of(plan) else {
            let (input, set) = self.add(plan.children()[0], room, optimize)?;
            let output = match (
                plan.downcast_ref::<FilterExec>(),
                plan.downcast_ref::<ProjectionExec>(),
            ) {
                (Some(filter), _) => {
                    self.add_conditions(filter.predicate(), &filter.input().schema(), &input, set);
                    project(input, filter.projection().as_deref())
                }
                (_, items) => (items.iter().flat_map(|it| it.expr()))
                    .map(|it| substitute(&it.expr, &input))
                    .collect(),
            };
            return Ok((output, set));
        };
        use JoinType as J;
        let is_mirrored = matches!(
            join.kind,
            J::Right | J::RightSemi | J::RightAnti | J::RightMark
        );
        let (first, kind) = (
            usize::from(is_mirrored),
            if is_mirrored {
                join.kind.swap()
            } else {
                join.kind
            },
        );
        let (kept, kept_set) = self.add(join.sides[first], room - 1, optimize)?;
        let (other, other_set) = match kind {
            J::Inner => self.add(
                join.sides[1],
                room - kept_set.count_ones() as usize,
                optimize,
            )?,
            _ => self.add_relation(join.sides[1 - first], optimize)?,
        };
        let (set, [left, right]) = (
            kept_set | other_set,
            if is_mirrored {
                [&other, &kept]
            } else {
                [&kept, &other]
            },
        );
        let mut on = Vec::from_iter(
            join.on
                .iter()
                .map(|(a, b)| (substitute(a, left), substitute(b, right))),
        );
        let read = join.residual.iter().flat_map(|it| it.column_indices());
        let read = Vec::from_iter(read.map(|it| {
            let side = [left, right][usize::from(it.side != JoinSide::Left)];
            side[it.index].clone()
        }));
        let mut output = match kind {
            J::Inner | J::Left => [&left[..], right].concat(),
            _ => kept.clone(),
        };
        if kind == J::Inner {
            on.into_iter().for_each(|(a, b)| self.add_equality(a, b));
            (join.residual.iter())
                .for_each(|it| self.add_conditions(it.expression(), it.schema(), &read, set));
        } else {
            if is_mirrored {
                on.iter_mut().for_each(|(a, b)| std::mem::swap(a, b));
            }
            let residual = join.residual.map(|it| substitute(it.expression(), &read));
            let exprs = on.iter().map(|key| &key.0).chain(&residual);
            let mut required = exprs.fold(0, |set, expr| set | self.relations_of(expr)) & kept_set;
            if required == 0
                || join
                    .residual
                    .is_some_and(|it| !cannot_fail(it.expression(), it.schema()))
            {
                required = kept_set;
            }
            let relation = self.relations.len() - 1;
            let mark = (kind == J::LeftMark).then_some(self.fields.len());
            output.extend(mark.map(|_| {
                self.add_column(
                    Arc::new(Field::new("mark", DataType::Boolean, false)),
                    relation,
                )
            }));
            self.relations[relation].dependence = Some(Dependence {
                kind,
                required,
                on,
                residual,
                null_equality: join.null_equality,
                is_null_aware: join.is_null_aware,
                mark,
            });
        }
        Ok((project(output, join.projection), set))
    }

    fn add_relation(
        &mut self,
        plan: &Plan,
        optimize: Optimize<'_>,
    ) -> Result<(Vec<ExprRef>, RelationSet)> {
        let (relation, first_column, plan) =
            (self.relations.len(), self.fields.len(), optimize(plan)?);
        let output = Vec::from_iter(
            plan.schema()
                .fields()
                .iter()
                .map(|it| self.add_column(it.clone(), relation)),
        );
        self.relations.push(Relation {
            plan,
            first_column,
            dependence: None,
        });
        Ok((output, 1 << relation))
    }

    fn add_column(&mut self, field: FieldRef, relation: usize) -> ExprRef {
        let column = Arc::new(Column::new(field.name(), self.fields.len()));
        self.fields.push(field);
        self.owners.push(relation);
        column
    }

    /// `predicate` reads `input`, whose types `schema` has, and was written above the relations `below`.
    fn add_conditions(
        &mut self,
        predicate: &ExprRef,
        schema: &Schema,
        input: &[ExprRef],
        below: RelationSet,
    ) {
        for conjunct in split_conjunction(predicate) {
            let expr = substitute(conjunct, input);
            let read = Some(self.relations_of(&expr))
                .filter(|&read| read != 0 && cannot_fail(conjunct, schema));
            self.conditions.push(Condition {
                expr,
                relations: read.unwrap_or(below),
            });
        }
    }

    /// Notes that an inner join has a key of `relation`, and so drops the rows that a left join has padded for it.
    fn make_inner(&mut self, relation: usize) {
        let is_plain = |join: &mut Dependence| {
            join.kind == JoinType::Left && join.null_equality == NullEquality::NullEqualsNothing
        };
        let Some(join) = self.relations[relation].dependence.take_if(is_plain) else {
            return;
        };
        // It guards the conditions that were written above it.
        let later = self
            .conditions
            .iter()
            .position(|it| it.relations >> relation & 1 == 1);
        if let Some(expr) = join.residual {
            let condition = Condition {
                expr,
                relations: join.required | 1 << relation,
            };
            self.conditions
                .insert(later.unwrap_or(self.conditions.len()), condition);
        }
        join.on
            .into_iter()
            .for_each(|(a, b)| self.add_equality(a, b));
    }

    fn add_equality(&mut self, a: ExprRef, b: ExprRef) {
        let keys = [a, b].map(|expr| Key {
            relation: self.relations_of(&expr).trailing_zeros() as usize,
            expr,
        });
        keys.iter().for_each(|key| self.make_inner(key.relation));
        let find = |key: &Key| {
            self.classes
                .iter()
                .position(|class| class.iter().any(|it| *it.expr == *key.expr))
        };
        let places = [find(&keys[0]), find(&keys[1])];
        let [own, other] = [0, 1].map(|side| {
            places[side].map_or(vec![keys[side].clone()], |it| self.classes[it].clone())
        });
        if places[0].is_some() && places[0] == places[1] {
            return;
        }
        if own
            .iter()
            .any(|a| other.iter().any(|b| a.relation == b.relation))
            || keys
                .iter()
                .any(|key| self.relations[key.relation].dependence.is_some())
        {
            return self.equalities.push(keys);
        }
        places
            .into_iter()
            .flatten()
            .for_each(|place| self.classes[place].clear());
        self.classes.retain(|class| !class.is_empty());
        self.classes.push([own, other].concat());
    }
}

fn substitute(expr: &ExprRef, input: &[ExprRef]) -> ExprRef {
    map_columns(expr, |column| input[column.index()].clone())
}

fn project(all: Vec<ExprRef>, columns: Option<&[usize]>) -> Vec<ExprRef> {
    columns.map_or(all.clone(), |columns| {
        columns.iter().map(|&it| all[it].clone()).collect()
    })
}
