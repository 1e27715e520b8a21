//! Lowers a hash join to a probe of its build side, which is DataFusion's left.
//!
//! A probe is one more step of its pipeline. The kernel is lowered once the build side has been read,
//! to fit its [`Index`]. The IR's `each` repeats the rest of the code for every row of a key, and is
//! left out where keys are unique. Columns of the build side are looked up where they are first
//! needed, or fetched by the host if they only come out. An outer join points rows without a match at
//! a last row of NULLs.
//!
//! Most joins are complete in the kernel, and more steps may follow. Two kinds end a pipeline, since
//! the host finishes them ([`JoinEnding`]). One gives rows of the build side by whether they were
//! matched. The other does that for probe rows under a residual condition, which takes all of a row's
//! pairs.

use std::sync::Arc;

use datafusion::common::{JoinSide, JoinType, NullEquality};
use datafusion::physical_expr::split_conjunction;
use datafusion::physical_plan::joins::HashJoinExec;
use manylane_common::types::is_text;
use manylane_kernel::{Bind, CompareOp, Index, Match, Probe, Type, Value};

use super::decimal::digits;
use super::source::ColumnPart;
use super::{ColumnSlot, Lowerer, SqlValue};
use crate::not_fused::{Lowered, NotFused};

/// What a kernel must know of a build side.
#[derive(Debug)]
pub struct JoinKeys {
    /// Its key has these words for each of the join's keys: a string's code; or else the validity if
    /// NULL equals NULL, the value, and its high word if `is_wide`.
    pub index: Index,
    /// For each of the join's keys, whether it is a decimal that takes two words.
    pub is_wide: Vec<bool>,
    /// The number of rows. As a row, it stands for no match, and one more for a NULL key.
    pub rows: u32,
}

impl JoinKeys {
    /// Stands for a build side that has not been read.
    fn placeholder(keys: usize) -> Self {
        Self {
            index: Index::new(vec![vec![0, 1 << 40, 0]; keys], None),
            is_wide: vec![false; keys],
            rows: 3,
        }
    }
}

/// What the host does for a join, by the indices in the sink of what it needs for that.
#[derive(Clone, Copy, Debug)]
pub struct JoinEnding {
    /// The build side's row, if those that were matched must be marked. The others come out at the
    /// end.
    pub marks: Option<usize>,
    /// Whether a pair passed the residual condition, and whether it is its probe row's last. Only
    /// all of a row's pairs together tell whether it has a match.
    pub pairs: Option<[usize; 2]>,
}

/// Whether rows of the build side come out by whether they were matched.
pub fn marks_build(join: &HashJoinExec) -> bool {
    use JoinType as J;
    matches!(
        join.join_type(),
        J::Left | J::Full | J::LeftSemi | J::LeftAnti | J::LeftMark
    )
}

/// Whether rows of the probe side come out by whether they were matched.
fn tests_probe(join: &HashJoinExec) -> bool {
    use JoinType as J;
    matches!(
        join.join_type(),
        J::Right | J::Full | J::RightSemi | J::RightAnti | J::RightMark
    )
}

/// Whether only rows of the build side come out.
pub fn gives_only_build(join: &HashJoinExec) -> bool {
    marks_build(join) && !matches!(join.join_type(), JoinType::Left | JoinType::Full)
}

/// Whether the host must finish `join`, so that no step can follow it in a kernel.
pub fn ends_pipeline(join: &HashJoinExec) -> bool {
    marks_build(join) || tests_probe(join) && join.filter().is_some()
}

impl Lowerer {
    pub(super) fn join(&mut self, join: &HashJoinExec) -> Lowered<()> {
        use JoinType as J;
        let (kind, relation) = (*join.join_type(), self.relations.len());
        if join.null_aware && kind != J::LeftAnti {
            return Err(NotFused::no_form("this form of NOT IN"));
        }
        let keys = self.variant.joins.get(relation - 1).cloned();
        let keys = keys.unwrap_or_else(|| Arc::new(JoinKeys::placeholder(join.on().len())));
        let (mut probe, has_key) = self.probe(join, &keys, relation)?;
        let (found, has_residual) = (probe.found, join.filter().is_some());
        let keeps_unmatched = join.null_aware || tests_probe(join) && kind != J::RightSemi;
        if !keeps_unmatched {
            self.keep(found);
            probe.found = self.always;
        }
        self.has_dropped = true;
        let needs_pairs = has_residual || matches!(kind, J::Inner | J::Left | J::Right | J::Full);
        let Match { mut row, is_last } = match needs_pairs {
            true => keys.index.matches(self, probe),
            false => keys.index.first_match(self, probe),
        };
        let no_row = Bind::argument(self, keys.rows.into());
        if matches!(kind, J::Right | J::Full) {
            row = self.select(found, row, no_row);
        }
        let probed = std::mem::take(&mut self.slots);
        let built = self.add_relation(join.left().schema(), Some(row));

        let mut passes = probe.found;
        if let Some(filter) = join.filter() {
            let slots = filter
                .column_indices()
                .iter()
                .map(|column| match column.side {
                    JoinSide::Left => built[column.index].clone(),
                    _ => probed[column.index].clone(),
                });
            (self.slots, self.schema) = (slots.collect(), filter.schema().clone());
            if tests_probe(join) || join.null_aware {
                // As in a filter, a conjunct that is NULL masks the errors of those after it.
                for conjunct in split_conjunction(filter.expression()) {
                    let condition = self.condition(conjunct, passes)?;
                    let holds = self.is_true(&condition);
                    passes = self.and(passes, holds);
                }
            } else {
                self.filter_by(filter.expression())?;
            }
        }
        let pairs = (tests_probe(join) && has_residual).then_some([passes, is_last]);
        if pairs.is_some() {
            let matters = self.or(passes, is_last);
            self.keep(matters);
        } else if kind == J::RightAnti {
            let is_alone = self.not(found);
            self.keep(is_alone);
        } else if join.null_aware {
            let null_row = Bind::argument(self, (keys.rows + 1).into());
            let unmatched = self.select(has_key, no_row, null_row);
            row = self.select(passes, row, unmatched);
        }
        if ends_pipeline(join) {
            self.ending = Some((marks_build(join).then_some(row), pairs));
        }

        let mark = vec![ColumnSlot::Computed(SqlValue::boolean(passes, self.always))];
        let slots = match kind {
            J::Inner | J::Left | J::Right | J::Full => [built, probed].concat(),
            J::LeftSemi | J::LeftAnti => built,
            J::RightSemi | J::RightAnti => probed,
            J::LeftMark => [built, mark].concat(),
            J::RightMark => [probed, mark].concat(),
        };
        self.slots = match &join.projection {
            Some(columns) => columns.iter().map(|&index| slots[index].clone()).collect(),
            None => slots,
        };
        Ok(())
    }

    /// Looks for the row's key. Also gives whether that is not NULL.
    fn probe(
        &mut self,
        join: &HashJoinExec,
        keys: &JoinKeys,
        relation: usize,
    ) -> Lowered<(Probe, Value)> {
        let nulls_match = join.null_equality() == NullEquality::NullEqualsNull;
        let (mut words, mut has_key, mut can_match) = (Vec::new(), self.always, self.always);
        for (key, (built, probed)) in join.on().iter().enumerate() {
            let built_ty = built.data_type(&join.left().schema())?;
            let ty = probed.data_type(&self.schema)?;
            if is_text(&built_ty) && is_text(&ty) {
                let source = self.derive(probed)?;
                self.check_fallibility(&source, self.always)?;
                let code = self.read_part(&source, ColumnPart::KeyCodes { relation, key });
                words.push(self.b.convert(code, Type::U64));
                let is_null = self.b.compare_with(CompareOp::Eq, code, 0);
                has_key = self.and_not(has_key, is_null);
                continue;
            }
            let scale = |ty| Some(digits(ty)?.1);
            if built_ty != ty && scale(&ty).is_none_or(|s| scale(&built_ty) != Some(s)) {
                return Err(NotFused::no_form(format_args!(
                    "joining {built_ty} with {ty}"
                )));
            }
            let a = self.operand(probed, self.always)?;
            let mut parts = vec![self.key_word(&a)];
            let mut fits = self.always;
            match keys.is_wide[key] {
                true => parts.push(self.wide(&a).high),
                false => fits = self.is_narrow(&a),
            }
            if nulls_match {
                words.push(self.b.convert(a.valid, Type::U64));
                words.extend(parts.into_iter().map(|word| self.or_zero(a.valid, word)));
                let is_null = self.not(a.valid);
                fits = self.or(fits, is_null);
            } else {
                words.extend(parts);
                fits = self.and(fits, a.valid);
            }
            (has_key, can_match) = (self.and(has_key, a.valid), self.and(can_match, fits));
        }
        let mut probe = keys.index.probe(self, &words);
        probe.found = self.and(probe.found, can_match);
        Ok((probe, has_key))
    }
}
