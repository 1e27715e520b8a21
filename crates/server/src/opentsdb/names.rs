//! The routes by which a query editor learns what there is.

use std::collections::BTreeMap;
use std::time::Instant;

use manylane_tsdb::{Aggregator, FILTERS, Names, Series, tags_of};
use serde_json::{Value, json};

use super::failure::{ApiFailure, Result};
use super::http::{ApiRequest, ApiResponse};
use super::request::{Fields, braced, parse_json};
use super::{TsdbState, VERSION};

const USUAL_COUNT: usize = 25;

fn ok(body: Value) -> Result<ApiResponse> {
    Ok((200, body.to_string()))
}

/// A parameter, from the body's JSON if there is any.
fn parameter(call: &ApiRequest, fields: Option<Fields<'_>>, name: &str) -> Result<Option<String>> {
    fields.map_or(
        Ok(call
            .get(name)
            .filter(|text| !text.is_empty())
            .map(str::to_owned)),
        |fields| fields.text(name),
    )
}

fn count(name: &str, text: Option<String>) -> Result<usize> {
    text.map_or(Ok(USUAL_COUNT), |text| {
        text.parse()
            .map_err(|_| ApiFailure::bad(format!("Unable to parse '{name}' as a number")))
    })
}

pub(super) fn suggest(call: &ApiRequest, shared: &TsdbState) -> Result<ApiResponse> {
    let json = (!call.body().is_empty())
        .then(|| parse_json(call.body()))
        .transpose()?;
    let fields = json
        .as_ref()
        .map(|json| Fields::of("the body", json))
        .transpose()?;
    let kind = match parameter(call, fields, "type")?.as_deref() {
        Some("metrics") => Names::Metrics,
        Some("tagk") => Names::Tags,
        Some("tagv") => Names::Values,
        Some(other) => {
            return Err(ApiFailure::bad(format!(
                "Invalid 'type' parameter: {other}"
            )));
        }
        None => return Err(ApiFailure::bad("Missing 'type' parameter")),
    };
    let most = Some(count("max", parameter(call, fields, "max")?)?)
        .filter(|&most| most > 0)
        .unwrap_or(USUAL_COUNT);
    let prefix = parameter(call, fields, "q")?.unwrap_or_default();
    let names = shared
        .store
        .suggest(kind, &prefix, most.min(shared.config.max_answer_series + 1));
    check_len(names.len(), shared)?;
    ok(names.iter().map(|name| &**name).collect())
}

fn check_len(len: usize, shared: &TsdbState) -> Result<()> {
    match len > shared.config.max_answer_series {
        true => Err(ApiFailure::new(
            413,
            "The answer would be longer than --max-answer-series allows; ask for less",
        )),
        false => Ok(()),
    }
}

pub(super) fn lookup(call: &ApiRequest, shared: &TsdbState) -> Result<ApiResponse> {
    let (started, json) = (
        Instant::now(),
        (!call.body().is_empty())
            .then(|| parse_json(call.body()))
            .transpose()?,
    );
    let fields = json
        .as_ref()
        .map(|json| Fields::of("the body", json))
        .transpose()?;
    let (metric, pairs): (String, Vec<[String; 2]>) = match fields {
        Some(fields) => {
            let pair = |pair: Fields<'_>| {
                Ok([pair.text("key")?, pair.text("value")?].map(Option::unwrap_or_default))
            };
            (
                fields.text("metric")?.unwrap_or_default(),
                fields
                    .objects("tags")?
                    .into_iter()
                    .map(pair)
                    .collect::<Result<_>>()?,
            )
        }
        None => {
            let (metric, lists) = braced(
                call.get("m")
                    .ok_or_else(|| ApiFailure::bad("Missing parameter 'm'"))?,
            )?;
            (
                metric.to_owned(),
                lists
                    .concat()
                    .into_iter()
                    .map(|pair| [pair.0, pair.1].map(str::to_owned))
                    .collect(),
            )
        }
    };
    let limit = count("limit", parameter(call, fields, "limit")?)?;
    let given = |name: &'_ String| !["", "*"].contains(&&**name);
    let unknown = |error: manylane_tsdb::Error| ApiFailure::new(404, error.to_string());
    for pair in &pairs {
        let mut names = pair
            .iter()
            .zip([Names::Tags, Names::Values])
            .filter(|(name, _)| given(name));
        names
            .try_for_each(|(name, kind)| shared.store.check(kind, name))
            .map_err(unknown)?;
    }
    let has = |series: &Series, [tag, value]: &[String; 2]| {
        tags_of(&series.key)
            .any(|own| (!given(tag) || own.0 == tag) && (!given(value) || own.1 == value))
    };
    // Of the pairs with one name, any will do.
    let fits = |series: &Series| {
        pairs.iter().all(|pair| {
            pairs.iter().any(|other| {
                (other == pair || given(&pair[0]) && other[0] == pair[0]) && has(series, other)
            })
        })
    };
    let mut found = shared
        .store
        .series(given(&metric).then_some(&metric))
        .map_err(unknown)?;
    found.retain(fits);
    found.sort_unstable_by(|a, b| a.key.cmp(&b.key));
    let shown = &found[..if limit == 0 {
        found.len()
    } else {
        limit.min(found.len())
    }];
    check_len(shown.len(), shared)?;
    let result = |series: &Series| json!({"metric": series.metric(), "tags": tags_of(&series.key).collect::<BTreeMap<_, _>>(), "tsuid": format!("{:018X}", series.id)});
    ok(json!({
        "type": "LOOKUP",
        "metric": metric,
        "tags": pairs.iter().map(|[key, value]| json!({"key": key, "value": value})).collect::<Value>(),
        "limit": limit,
        "time": started.elapsed().as_millis() as u64,
        "startIndex": 0,
        "totalResults": found.len(),
        "results": shown.iter().map(result).collect::<Value>(),
    }))
}

pub(super) fn aggregators() -> Result<ApiResponse> {
    ok(Aggregator::all()
        .iter()
        .map(|aggregator| aggregator.name)
        .collect())
}

pub(super) fn filters() -> Result<ApiResponse> {
    let entry = |[kind, example, description]: [&str; 3]| {
        (
            kind.to_owned(),
            json!({"examples": format!("host={kind}({example})"), "description": description}),
        )
    };
    ok(Value::Object(FILTERS.map(entry).into_iter().collect()))
}

pub(super) fn version() -> Result<ApiResponse> {
    let own = concat!("manylane-", env!("CARGO_PKG_VERSION"));
    ok(json!({
        "version": VERSION, "short_revision": own, "full_revision": own, "timestamp": "0", "repo_status": "MINT",
        "user": "", "host": "", "repo": "manylane", "branch": "",
    }))
}
