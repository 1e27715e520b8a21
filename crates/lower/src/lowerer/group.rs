//! Lowers an aggregate to a grouping sink whose groups become DataFusion's partial states.
//!
//! A group's key is a few 64-bit words, and its state a few more that start at zero. The final stage
//! merges states with equal keys, so the sink's key may be finer than the query's. The argument of a
//! `DISTINCT` aggregate joins the key, and so does the high word of a long decimal under `min` or `max`.
//!
//! A median needs every value, which must therefore leave the device. So with one, the kernel emits each row's words,
//! and the host groups them.

use datafusion::arrow::datatypes::DataType;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_plan::aggregates::AggregateExec;
use manylane_common::ExprRef;
use manylane_common::types::is_text;
use manylane_functions::number::Total;
use manylane_kernel::group::MAX_KEY_WORDS;
use manylane_kernel::{BinaryOp, Fold, Scalar, Sink, Type, Value};

use super::aggregate::{AggregateKind, check_state};
use super::decimal::digits;
use super::source::{ColumnPart, Source};
use super::{Lowerer, SqlValue, intern};
use crate::not_fused::{Lowered, NotFused};
use crate::types::kernel_type;

/// A table of groups must be flushed after so many rows. With those of one more run, a sum of 32-bit integers still fits
/// one word.
pub const MAX_HELD_ROWS: u64 = 1 << 31;

/// One of a group's words.
#[derive(Clone, Copy, Debug)]
pub enum GroupWord {
    /// A word of the key, by its index among those.
    Key(usize),
    /// A key that tells only the values of `DISTINCT` aggregates, or the strings of a `min` or `max`, apart.
    Distinct(usize),
    /// A word of the folds' state, by its index among those.
    State(usize),
}

/// How a value is made from a group's words.
#[derive(Clone, Debug)]
pub enum Coding {
    /// The value's bits, and for a decimal perhaps its high word.
    Plain(GroupWord, Option<GroupWord>),
    /// The number of a bucket of so many ticks. Unlike times, those lie close together.
    Bucket(GroupWord, u64),
    /// A minimum or maximum, kept as the greatest of words that sort as the values do.
    Extreme {
        /// What [`unrank`](crate::unrank) takes. With a high word, it is the low word instead.
        rank: GroupWord,
        /// A long decimal's high word, which is part of the key.
        high: Option<GroupWord>,
        /// Whether the bits of `rank` are inverted, as they are for a minimum.
        is_inverted: bool,
    },
    /// A wide sum, plus perhaps another in units of 2⁶⁴.
    DecimalSum(GroupWord, Option<GroupWord>),
    /// The mean from a [`Fold::Moments`] that starts at this word.
    Mean(GroupWord),
    /// The sum of squared distances from that mean.
    SquaredDistances(GroupWord),
    /// The same two for the second variable of a [`Fold::PairMoments`] that starts at this word.
    SecondMean(GroupWord),
    /// See [`Self::SecondMean`].
    SecondSquaredDistances(GroupWord),
    /// The sum of the products of both variables' distances from their means.
    Products(GroupWord),
    /// The list of the group's values of the [`CollectedValue`] with this index.
    Collected(usize),
    /// The code of a string from this source.
    Text(GroupWord, Source),
    /// The list of this column's values that are not NULL, over the groups that have one key.
    List(Box<StateColumn>),
    /// The least of this column's strings over those groups, or with `false` the greatest.
    TextExtreme(Box<StateColumn>, bool),
}

/// One column of the partial state.
#[derive(Clone, Debug)]
pub struct StateColumn {
    /// Where its value is.
    pub coding: Coding,
    /// The value is NULL if this is zero.
    pub present: Option<GroupWord>,
}

/// How the words of a group become a row of DataFusion's partial state.
#[derive(Clone, Debug)]
pub struct GroupLayout {
    /// The query's keys, and then the state of each call.
    pub columns: Vec<StateColumn>,
    /// The number of [`GroupWord::Key`]s, which come first.
    pub keys: usize,
    /// The number of [`GroupWord::Distinct`]s, which lie between those and the state.
    pub distinct_keys: usize,
    /// What makes up the state, in order.
    pub folds: Vec<Fold>,
    /// If there are any, the sink emits the keys, what each fold reads, and then these.
    pub collected: Vec<CollectedValue>,
}

/// A value that is kept for every row, by the indices of its words in the sink.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CollectedValue<T = usize> {
    /// Its bits.
    pub low: T,
    /// A long decimal's high word.
    pub high: Option<T>,
    /// Zero where it is NULL.
    pub present: Option<T>,
}

impl GroupLayout {
    /// The index of `word` among all of a group's words.
    #[inline]
    pub fn position(&self, word: GroupWord) -> usize {
        match word {
            GroupWord::Key(at) => at,
            GroupWord::Distinct(at) => self.keys + at,
            GroupWord::State(at) => self.keys + self.distinct_keys + at,
        }
    }
}

#[derive(Default)]
struct GroupLowerer {
    keys: Vec<Value>,
    distinct_keys: Vec<Value>,
    folds: Vec<Fold>,
    /// The arguments lowered so far, so that `sum(x)` and `avg(x)` share a fold.
    arguments: Vec<(ExprRef, Value, SqlValue)>,
    counts: Vec<(Value, GroupWord)>,
    collected: Vec<CollectedValue<Value>>,
}

impl GroupLowerer {
    fn key(&mut self, word: Value, is_distinct: bool) -> GroupWord {
        match is_distinct {
            true => GroupWord::Distinct(intern(&mut self.distinct_keys, word)),
            false => GroupWord::Key(intern(&mut self.keys, word)),
        }
    }

    fn fold(&mut self, fold: Fold) -> GroupWord {
        let index = intern(&mut self.folds, fold);
        GroupWord::State(self.folds[..index].iter().map(|fold| fold.words()).sum())
    }
}

impl Lowerer {
    pub(super) fn group(&mut self, aggregate: &AggregateExec) -> Lowered<(Sink, GroupLayout)> {
        let (mut grouping, mut columns) = (GroupLowerer::default(), Vec::new());
        for (key, _) in aggregate.group_expr().expr() {
            columns.push(self.key_column(key, self.always, false, &mut grouping)?);
        }
        for (call, filter) in aggregate.aggr_expr().iter().zip(aggregate.filter_expr()) {
            let mask = self.call_mask(filter.as_ref())?;
            let state = self.group_state(call, mask, &mut grouping)?;
            check_state(call, state.len())?;
            columns.extend(state);
        }
        let mut layout = GroupLayout {
            collected: Vec::new(),
            columns,
            keys: grouping.keys.len(),
            distinct_keys: grouping.distinct_keys.len(),
            folds: grouping.folds.clone(),
        };
        let (keys, folds) = (
            [grouping.keys, grouping.distinct_keys].concat(),
            grouping.folds,
        );
        if !grouping.collected.is_empty() {
            if layout.distinct_keys > 0 {
                return Err(NotFused::no_form(
                    "a median beside DISTINCT or the extreme of a string",
                ));
            }
            let operands = folds
                .iter()
                .flat_map(|fold| fold.operands())
                .map(|operand| operand.0);
            let mut emitted = Vec::from_iter(keys.into_iter().chain(operands));
            let mut place = |word| intern(&mut emitted, word);
            layout.collected =
                Vec::from_iter(grouping.collected.iter().map(|value| CollectedValue {
                    low: place(value.low),
                    high: value.high.map(&mut place),
                    present: value.present.map(&mut place),
                }));
            return Ok((Sink::Emit(emitted), layout));
        }
        match keys.len() {
            ..=MAX_KEY_WORDS => Ok((Sink::Group { keys, folds }, layout)),
            _ => Err(NotFused(format!(
                "its keys take more than {MAX_KEY_WORDS} words"
            ))),
        }
    }

    /// Makes `expr` a key, which is NULL outside `mask`.
    fn key_column(
        &mut self,
        expr: &ExprRef,
        mask: Value,
        is_distinct: bool,
        grouping: &mut GroupLowerer,
    ) -> Lowered<StateColumn> {
        let mut key =
            |this: &mut Self, valid, word| grouping.key(this.or_zero(valid, word), is_distinct);
        let (coding, valid) = if is_text(&expr.data_type(&self.schema)?) {
            let (source, code) = if self.shallow {
                (self.placeholder_source(), self.b.column(Type::U32))
            } else {
                let source = self.derive(expr)?;
                self.check_fallibility(&source, mask)?;
                let code = self.read_part(&source, ColumnPart::Codes);
                (source, code)
            };
            let code = self.b.convert(code, Type::U64);
            (Coding::Text(key(self, mask, code), source), mask)
        } else {
            let a = self.operand(expr, mask)?;
            let valid = self.and(mask, a.valid);
            let coding = if let Some(&(bucket, ticks)) = self.buckets.get(&a.value) {
                let bucket = self.b.bitcast(bucket, Type::U64);
                Coding::Bucket(key(self, valid, bucket), ticks)
            } else {
                // Whether `DISTINCT` takes `-0.0` for `0.0` is left to the final stage.
                let low = if is_distinct {
                    self.word(&a)
                } else {
                    self.key_word(&a)
                };
                let high = a.high.map(|high| self.b.bitcast(high, Type::U64));
                let low = key(self, valid, low);
                Coding::Plain(low, high.map(|high| key(self, valid, high)))
            };
            (coding, valid)
        };
        let present = (valid != self.always).then(|| {
            let word = self.b.convert(valid, Type::U64);
            key(self, self.always, word)
        });
        Ok(StateColumn { coding, present })
    }

    /// For a shallow lowering, whose layout is never used.
    fn placeholder_source(&self) -> Source {
        Source {
            relation: 0,
            columns: vec![0],
            expr: None,
            ty: DataType::Utf8View,
        }
    }

    fn count_word(&mut self, mask: Value, grouping: &mut GroupLowerer) -> GroupWord {
        if let Some(&(_, word)) = grouping.counts.iter().find(|(known, _)| *known == mask) {
            return word;
        }
        let word = grouping.fold(Fold::Sum(self.b.convert(mask, Type::U64)));
        grouping.counts.push((mask, word));
        word
    }

    fn group_state(
        &mut self,
        call: &AggregateFunctionExpr,
        mask: Value,
        grouping: &mut GroupLowerer,
    ) -> Lowered<Vec<StateColumn>> {
        let (function, arguments) = (AggregateKind::of(call)?, call.expressions());
        let column = |coding, present| StateColumn { coding, present };
        let name = call.fun().name();
        if call.is_distinct() && !matches!(function, AggregateKind::Min | AggregateKind::Max) {
            let [argument] = &arguments[..] else {
                return Err(NotFused::no_form(format_args!(
                    "{name}(DISTINCT) of several values"
                )));
            };
            check_list(call, &argument.data_type(&self.schema)?)?;
            let values = self.key_column(argument, mask, true, grouping)?;
            return Ok(vec![column(Coding::List(Box::new(values)), None)]);
        }
        if function == AggregateKind::Count {
            let counted = self.all_valid(&arguments, mask)?;
            return Ok(vec![column(
                Coding::Plain(self.count_word(counted, grouping), None),
                None,
            )]);
        }
        // Codes have no order, so the host compares a group's distinct strings. Without groups, that saves nothing.
        if matches!(function, AggregateKind::Min | AggregateKind::Max)
            && call.field().data_type().is_string()
            && !grouping.keys.is_empty()
        {
            let strings = Box::new(self.key_column(&arguments[0], mask, true, grouping)?);
            return Ok(vec![column(
                Coding::TextExtreme(strings, function == AggregateKind::Min),
                None,
            )]);
        }
        if function == AggregateKind::Covariance {
            let [y, x] = [
                self.operand(&arguments[0], mask)?,
                self.operand(&arguments[1], mask)?,
            ];
            let both = self.and(x.valid, y.valid);
            let counted = self.and(mask, both);
            let counts = self.b.convert(counted, Type::U64);
            let word = grouping.fold(Fold::PairMoments(x.value, y.value, counts));
            let codings = [
                Coding::Plain(word, None),
                Coding::Mean(word),
                Coding::SquaredDistances(word),
                Coding::SecondMean(word),
                Coding::SecondSquaredDistances(word),
                Coding::Products(word),
            ];
            return Ok(codings.map(|coding| column(coding, None)).to_vec());
        }
        let a = self.masked_argument(&arguments[0], mask, grouping)?;
        if function == AggregateKind::Median {
            check_list(call, &a.ty)?;
            let value = CollectedValue {
                low: self.word(&a),
                high: a.high.map(|high| self.b.bitcast(high, Type::U64)),
                present: (a.valid != self.always).then(|| self.b.convert(a.valid, Type::U64)),
            };
            return Ok(vec![column(
                Coding::Collected(intern(&mut grouping.collected, value)),
                None,
            )]);
        }
        // A group has at least one row.
        let present = (a.valid != self.always).then(|| self.count_word(a.valid, grouping));
        let state_ty = call
            .state_fields()?
            .pop()
            .map(|field| field.data_type().clone());
        let no_form = || NotFused::no_form(format_args!("{name} of {}", a.ty));
        let is_exact = Total::of(call.fun()).is_some();
        let state_scale = match state_ty {
            Some(DataType::Decimal128(_, scale) | DataType::Decimal256(_, scale)) => {
                Some(scale as u32)
            }
            _ => None,
        };
        match digits(&a.ty) {
            Some((_, scale)) if state_scale == Some(scale) => {}
            None if state_ty.as_ref() == Some(&a.ty) || is_exact => {}
            _ => return Err(no_form()),
        }
        Ok(match function {
            AggregateKind::Min | AggregateKind::Max => {
                vec![column(
                    self.extreme_coding(&a, function == AggregateKind::Min, grouping),
                    present,
                )]
            }
            AggregateKind::Sum => vec![column(
                self.sum_coding(&a, grouping).ok_or_else(no_form)?,
                present,
            )],
            AggregateKind::Average => vec![
                column(
                    Coding::Plain(self.count_word(a.valid, grouping), None),
                    present,
                ),
                column(self.sum_coding(&a, grouping).ok_or_else(no_form)?, present),
            ],
            AggregateKind::Count | AggregateKind::Covariance | AggregateKind::Median => {
                return Err(no_form());
            }
            AggregateKind::Variance => {
                let counts = self.b.convert(a.valid, Type::U64);
                let word = grouping.fold(Fold::Moments(a.value, counts));
                let codings = [
                    Coding::Plain(word, None),
                    Coding::Mean(word),
                    Coding::SquaredDistances(word),
                ];
                codings.map(|coding| column(coding, None)).to_vec()
            }
        })
    }

    /// `expr`, which is NULL outside `mask` and zero where it is NULL.
    fn masked_argument(
        &mut self,
        expr: &ExprRef,
        mask: Value,
        grouping: &mut GroupLowerer,
    ) -> Lowered<SqlValue> {
        let mut known = grouping.arguments.iter();
        if let Some((.., a)) = known.find(|(known, under, _)| known == expr && *under == mask) {
            return Ok(a.clone());
        }
        let mut a = self.operand(expr, mask)?;
        a.valid = self.and(mask, a.valid);
        let (term, zero) = (
            a.value,
            self.b.constant(Scalar::from_bits(self.b.ty(a.value), 0)),
        );
        a.value = self.or_zero(a.valid, term);
        self.note_choice(a.value, term, zero);
        a.high = a.high.map(|high| self.or_zero(a.valid, high));
        grouping.arguments.push((expr.clone(), mask, a.clone()));
        Ok(a)
    }

    fn sum_coding(&mut self, a: &SqlValue, grouping: &mut GroupLowerer) -> Option<Coding> {
        if a.ty.is_integer() && self.fits(a.value, Type::I32) {
            let term = self.b.convert(a.value, Type::I64);
            let sum = grouping.fold(Fold::Sum(self.b.bitcast(term, Type::U64)));
            return Some(Coding::Plain(sum, None));
        }
        if a.ty == DataType::UInt64 {
            let term = SqlValue {
                high: Some(self.b.constant(0_i64)),
                ty: DataType::Decimal128(20, 0),
                ..a.with_value(self.b.bitcast(a.value, Type::I64))
            };
            return self.sum_coding(&term, grouping);
        }
        if digits(&a.ty).is_some() || a.ty == DataType::Int64 {
            // The low word is summed as a signed number, so the high word makes up for its sign.
            let high = a.high.map(|high| {
                let sign = self.b.binary_with(BinaryOp::Shr, a.value, 63);
                grouping.fold(Fold::WideSum(self.b.binary(BinaryOp::Sub, high, sign)))
            });
            return Some(Coding::DecimalSum(
                grouping.fold(Fold::WideSum(a.value)),
                high,
            ));
        }
        (a.ty == DataType::Float64)
            .then(|| Coding::Plain(grouping.fold(Fold::FloatSum(a.value)), None))
    }

    fn extreme_coding(
        &mut self,
        a: &SqlValue,
        is_inverted: bool,
        grouping: &mut GroupLowerer,
    ) -> Coding {
        let high = a
            .high
            .map(|high| grouping.key(self.b.bitcast(high, Type::U64), false));
        let mut rank = match high {
            Some(_) => self.b.bitcast(a.value, Type::U64),
            None => self.rank(a.value),
        };
        if is_inverted {
            rank = self.b.not(rank);
        }
        Coding::Extreme {
            rank: grouping.fold(Fold::Max(self.or_zero(a.valid, rank))),
            high,
            is_inverted,
        }
    }
}

/// Refuses an aggregate whose state is not a list of values of its `argument`'s kind.
fn check_list(call: &AggregateFunctionExpr, argument: &DataType) -> Lowered<()> {
    let scale = |ty| Some(digits(ty)?.1);
    let fields = call.state_fields()?;
    let fits = match fields.first().map(|field| field.data_type()) {
        Some(DataType::List(item)) if is_text(argument) => is_text(item.data_type()),
        Some(DataType::List(item)) if scale(argument).is_some() => {
            scale(argument) == scale(item.data_type())
        }
        Some(DataType::List(item)) => item.data_type() == argument && kernel_type(argument).is_ok(),
        _ => false,
    };
    let (name, distinct) = (
        call.fun().name(),
        if call.is_distinct() { "(DISTINCT)" } else { "" },
    );
    fits.then_some(())
        .ok_or_else(|| NotFused::no_form(format_args!("{name}{distinct} of {argument}")))
}
