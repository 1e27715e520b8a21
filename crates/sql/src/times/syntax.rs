//! `AT TIME ZONE`, `SET TIME ZONE`, `SHOW TIME ZONE`, and the literals that Arrow would misread.

use std::ops::ControlFlow;

use datafusion::arrow::compute::kernels::cast_utils::{
    parse_interval_month_day_nano, string_to_timestamp_nanos,
};
use datafusion::arrow::datatypes::IntervalMonthDayNano;
use datafusion::common::{DataFusionError, Result, plan_datafusion_err, plan_err};
use datafusion::execution::SessionState;
use datafusion::sql::parser::{ResetStatement, Statement};
use datafusion::sql::sqlparser::ast::{
    self, CastKind, DataType, Expr, Ident, Interval, ObjectName, Set, TableFactor, UnaryOperator,
    Value, ValueWithSpan, VisitorMut, visit_expressions_mut,
};
use datafusion::sql::sqlparser::parser::Parser;
use manylane_common::join;
use manylane_functions::time::{Field, Zone, format_timestamp, parse_interval, parse_timestamp};

use super::types::names_instant;
use crate::settings::ZONE_SETTING;
use crate::syntax::ast::call;
use crate::syntax::dialect::{ManylaneDialect, visit_statement};

pub(crate) fn rewrite_syntax(statement: &mut Statement, state: &SessionState) -> Result<()> {
    let config = state.config_options();
    let zone_name = config.execution.time_zone.as_deref().unwrap_or("UTC");
    if let Statement::Statement(inner) = statement
        && let Some(replacement) = zone_statement(inner, zone_name)?
    {
        *statement = replacement;
        return Ok(());
    }
    let mut visitor = TimeSyntax {
        zone: Zone::of_session(config)?,
        zone_name,
    };
    visit_statement(statement, &mut visitor)
        .break_value()
        .map_or(Ok(()), Err)
}

fn text(text: impl Into<String>) -> Expr {
    Expr::value(Value::SingleQuotedString(text.into()))
}

fn quoted(expr: &mut Expr) -> Option<&mut String> {
    match expr {
        Expr::Value(ValueWithSpan {
            value: Value::SingleQuotedString(text),
            ..
        }) => Some(text),
        _ => None,
    }
}

/// What stands for `statement`, if that sets or shows the time zone.
fn zone_statement(statement: &ast::Statement, current: &str) -> Result<Option<Statement>> {
    let is_zone = |name: String| ["timezone", "time zone"].contains(&&*name.to_ascii_lowercase());
    let mut value = match statement {
        ast::Statement::ShowVariable { variable } if is_zone(join(variable, " ")) => {
            let sql = format!("SELECT {} AS \"TimeZone\"", text(current));
            let query = Parser::new(&ManylaneDialect)
                .try_with_sql(&sql)?
                .parse_statement()?;
            return Ok(Some(Statement::Statement(Box::new(query))));
        }
        ast::Statement::Set(Set::SetTimeZone {
            local: false,
            value,
        }) => value.clone(),
        ast::Statement::Set(Set::SingleAssignment {
            scope: None | Some(ast::ContextModifier::Session),
            variable,
            values,
            ..
        }) if is_zone(variable.to_string()) && values.len() == 1 => values[0].clone(),
        _ => return Ok(None),
    };
    let variable = ObjectName::from(ZONE_SETTING.split('.').map(Ident::new).collect::<Vec<_>>());
    let name = match &mut value {
        Expr::Identifier(word)
            if ["default", "local"].contains(&&*word.value.to_ascii_lowercase()) =>
        {
            return Ok(Some(Statement::Reset(ResetStatement::Variable(variable))));
        }
        Expr::Identifier(word) => word.value.clone(),
        Expr::Interval(literal) => {
            let offset =
                interval_value(literal)?.filter(|offset| (offset.months, offset.days) == (0, 0));
            let offset =
                offset.ok_or_else(|| plan_datafusion_err!("{literal} is no offset from UTC"))?;
            offset_name(offset.nanoseconds as f64 / 3.6e12)
        }
        value => quoted(value).cloned().unwrap_or_else(|| value.to_string()),
    };
    let name = match (name.parse(), &value) {
        (Ok(hours), _) => offset_name(hours),
        (_, Expr::Interval(_)) => name,
        // To PostgreSQL, '+02:00' is behind UTC.
        _ if name.starts_with(['+', '-']) => Zone::of_argument(&name).map(|_| name)?,
        _ => name,
    };
    let set = Set::SingleAssignment {
        scope: None,
        hivevar: false,
        variable,
        values: vec![text(name)],
    };
    Ok(Some(Statement::Statement(Box::new(set.into()))))
}

/// The name of the zone that is so many `hours` ahead of UTC.
fn offset_name(hours: f64) -> String {
    let (sign, minutes) = (
        if hours < 0.0 { '-' } else { '+' },
        (hours.abs() * 60.0).round(),
    );
    format!(
        "{sign}{:02}:{:02}",
        (minutes / 60.0).floor(),
        minutes % 60.0
    )
}

/// The value of a literal, unless it has a form that is left to DataFusion.
fn interval_value(literal: &Interval) -> Result<Option<IntervalMonthDayNano>> {
    let amount = match &*literal.value {
        Expr::Value(value)
            if let Value::SingleQuotedString(text) | Value::Number(text, _) = &value.value =>
        {
            text
        }
        _ => return Ok(None),
    };
    if literal
        .leading_precision
        .or(literal.fractional_seconds_precision)
        .is_some()
    {
        return Ok(None);
    }
    let field = |field: &Option<ast::DateTimeField>| {
        field
            .as_ref()
            .map(|field| Field::parse(&field.to_string()))
            .transpose()
    };
    let (first, last) = (field(&literal.leading_field)?, field(&literal.last_field)?);
    match (first, last, amount.matches(':').count()) {
        (Some(Field::Minute), Some(Field::Second), 1) => {
            plan_err!("write the hours too in {literal}")
        }
        _ => parse_interval(amount, last.or(first)).map(Some),
    }
}

struct TimeSyntax<'a> {
    zone: Zone,
    zone_name: &'a str,
}

impl TimeSyntax<'_> {
    /// Spells out an interval that Arrow would refuse or read otherwise. Others keep their text, which may name a column.
    fn interval(literal: &mut Interval) -> Result<()> {
        let Some(value) = interval_value(literal)? else {
            return Ok(());
        };
        let is_plain = literal.leading_field.is_none() && literal.last_field.is_none();
        let by_arrow =
            quoted(&mut literal.value).and_then(|text| parse_interval_month_day_nano(text).ok());
        if !is_plain || by_arrow != Some(value) {
            let IntervalMonthDayNano {
                months,
                days,
                nanoseconds,
            } = value;
            *literal.value = text(format!(
                "{months} months {days} days {nanoseconds} nanoseconds"
            ));
            (literal.leading_field, literal.last_field) = (None, None);
        }
        Ok(())
    }

    /// Gives an instant its offset, so that a view or a default keeps it in any session. That is also the one form that
    /// Arrow reads rightly, and it casts the arguments of table functions and of `EXECUTE`.
    fn timestamp(&self, literal: &mut String, ty: &DataType) -> Result<()> {
        let (DataType::Timestamp(..), Ok((local, written))) = (ty, parse_timestamp(literal)) else {
            return Ok(());
        };
        let is_instant = names_instant(ty);
        let time = if is_instant {
            written.unwrap_or(self.zone).instant(local)
        } else {
            local
        };
        let by_arrow = string_to_timestamp_nanos(literal).ok().map(i128::from);
        if by_arrow != Some(time) || is_instant && written.is_none() {
            *literal = format_timestamp(time, is_instant.then_some(Zone::UTC))?;
        }
        Ok(())
    }

    fn rewrite(&self, expr: &mut Expr) -> Result<()> {
        match expr {
            Expr::AtTimeZone {
                timestamp,
                time_zone,
            } => {
                *expr = call("timezone", [(**time_zone).clone(), (**timestamp).clone()]);
            }
            Expr::Interval(literal) => Self::interval(literal)?,
            Expr::TypedString(typed) => {
                if let Value::SingleQuotedString(literal) = &mut typed.value.value {
                    self.timestamp(literal, &typed.data_type)?;
                }
            }
            Expr::Cast {
                expr, data_type, ..
            } => {
                quoted(expr).map_or(Ok(()), |literal| self.timestamp(literal, data_type))?;
            }
            // DataFusion would put the minus before the literal's text, where it belongs to the first part alone.
            Expr::UnaryOp {
                op: UnaryOperator::Minus,
                expr: operand,
            } if matches!(**operand, Expr::Interval(_)) => {
                **operand = Expr::Nested(operand.clone());
            }
            _ => {}
        }
        Ok(())
    }
}

impl VisitorMut for TimeSyntax<'_> {
    type Break = DataFusionError;

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<DataFusionError> {
        self.rewrite(expr)
            .map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }

    /// The arguments of a table function are computed before any rule replaces their casts, so these become calls.
    fn post_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<DataFusionError> {
        let (
            TableFactor::Table {
                args: Some(arguments),
                ..
            },
            false,
        ) = (table, self.zone == Zone::UTC)
        else {
            return ControlFlow::Continue(());
        };
        visit_expressions_mut(&mut arguments.args, |expr| {
            if let Expr::Cast {
                expr: operand,
                data_type,
                ..
            } = expr
                && quoted(operand).is_none()
            {
                let instant = call("to_timestamp", [(**operand).clone()]);
                match data_type {
                    DataType::Date => *expr = call("to_date", [(**operand).clone()]),
                    DataType::Timestamp(..) if names_instant(data_type) => **operand = instant,
                    DataType::Timestamp(..) => {
                        **operand = call("timezone", [text(self.zone_name), instant])
                    }
                    _ => {}
                }
            }
            ControlFlow::Continue(())
        })
    }

    /// `EXECUTE` would cast text to a declared `TIMESTAMPTZ` in UTC, so it stays text until the statement's own cast.
    fn pre_visit_statement(
        &mut self,
        statement: &mut ast::Statement,
    ) -> ControlFlow<DataFusionError> {
        let ast::Statement::Prepare {
            data_types,
            statement,
            ..
        } = statement
        else {
            return ControlFlow::Continue(());
        };
        for (number, ty) in (1..).zip(data_types).filter(|(_, ty)| names_instant(ty)) {
            let (data_type, parameter) = (
                std::mem::replace(ty, DataType::Text),
                Value::Placeholder(format!("${number}")),
            );
            visit_expressions_mut(statement, |expr| {
                if matches!(expr, Expr::Value(value) if value.value == parameter) {
                    *expr = Expr::Cast {
                        kind: CastKind::Cast,
                        expr: Box::new(expr.clone()),
                        data_type: data_type.clone(),
                        array: false,
                        format: None,
                    };
                }
                ControlFlow::Continue(())
            })?;
        }
        ControlFlow::Continue(())
    }
}
