//! `/api/query`. It runs on the compute runtime, and stops if its client goes.

use std::fmt::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use manylane_tsdb::{Group, Query, QueryContext, Value};
use serde_json::json;
use tokio::task::JoinSet;

use super::TsdbState;
use super::failure::{ApiFailure, Result};
use super::http::{ApiRequest, ApiResponse};
use super::request::QueryRequest;

pub(super) async fn answer(
    read: impl FnOnce() -> Result<ApiRequest> + Send + 'static,
    shared: &Arc<TsdbState>,
) -> Result<ApiResponse> {
    let (mut task, own) = (JoinSet::new(), shared.clone());
    task.spawn_on(
        async move { run(QueryRequest::read(&read()?)?, &own).await },
        &shared.compute,
    );
    let most = Some(shared.query_timeout)
        .filter(|most| !most.is_zero())
        .unwrap_or(Duration::MAX);
    match tokio::time::timeout(most, task.join_next()).await {
        Ok(Some(body)) => Ok((200, body??)),
        _ => Err(ApiFailure::new(
            408,
            format!("The query took more than {most:?}; see --statement-timeout"),
        )),
    }
}

async fn run(request: QueryRequest, shared: &TsdbState) -> Result<String> {
    let (started, _counted) = (
        Instant::now(),
        shared.metrics.gauge(|counts| &mut counts.running),
    );
    let mut context = QueryContext {
        session: shared.session.clone(),
        times: request.times,
        zone: request.zone,
        series_left: shared.config.max_answer_series,
        points_left: shared.config.max_answer_points,
        usage: Default::default(),
    };
    let body = async {
        let mut body = String::from("[");
        for (index, (query, sampling)) in request.queries.iter().enumerate() {
            let shown = request
                .shows_queries
                .then(|| show(query, sampling.as_deref(), index));
            for group in shared.store.query(query, &mut context).await? {
                body += if body.len() > 1 { "," } else { "" };
                write_group(&mut body, &group, query, shown.as_deref(), &request);
            }
        }
        Ok(body + "]")
    };
    let body = body.await;
    shared.metrics.add(started.elapsed(), &context.usage);
    if shared.logs_queries {
        let queries = request
            .queries
            .iter()
            .enumerate()
            .map(|(index, (query, sampling))| show(query, sampling.as_deref(), index));
        let queries = format!("[{}]", queries.collect::<Vec<_>>().join(","));
        let devices: Vec<_> = context.usage.rows.keys().map(ToString::to_string).collect();
        tracing::info!(
            queries,
            seconds = started.elapsed().as_secs_f64(),
            devices = devices.join(","),
            "query"
        );
    }
    body
}

/// A sub-query as `showQuery` has it. Grafana finds its panel's by `index`.
fn show(query: &Query, sampling: Option<&str>, index: usize) -> String {
    let filters = query.filters.iter();
    let tags = filters.clone().filter(|filter| filter.groups);
    let tags: serde_json::Map<_, _> = tags
        .map(|filter| {
            (
                filter.tag.clone(),
                json!(format!("{}({})", filter.kind, filter.text)),
            )
        })
        .collect();
    let filters = filters.map(|filter| json!({"type": filter.kind, "tagk": filter.tag, "filter": filter.text, "group_by": filter.groups, "groupBy": filter.groups}));
    let options = query.rate.map(|rate| json!({"counter": rate.is_counter, "counterMax": rate.counter_max, "resetValue": rate.reset_value, "dropResets": rate.drops_resets}));
    let shown = json!({
        "aggregator": query.aggregator.name,
        "metric": query.metric,
        "downsample": sampling,
        "rate": options.is_some(),
        "rateOptions": options,
        "tags": tags,
        "filters": filters.collect::<Vec<_>>(),
        "explicitTags": query.has_explicit_tags,
        "index": index,
    });
    shown.to_string()
}

fn write_group(
    body: &mut String,
    group: &Group,
    query: &Query,
    shown: Option<&str>,
    request: &QueryRequest,
) {
    let (metric, tags, merged) = (
        json!(query.metric),
        json!(group.tags),
        json!(group.aggregate_tags),
    );
    let _ = write!(
        body,
        r#"{{"metric":{metric},"tags":{tags},"aggregateTags":{merged},"#
    );
    body.extend(
        shown
            .into_iter()
            .flat_map(|shown| [r#""query":"#, shown, ","]),
    );
    body.push_str(if request.has_arrays {
        r#""dps":["#
    } else {
        r#""dps":{"#
    });
    let unit = if request.has_milliseconds { 1 } else { 1000 };
    // An object cannot have a second twice, and its readers would keep the last.
    let seconds = group
        .points
        .chunk_by(|a, b| !request.has_arrays && a.0 / unit == b.0 / unit);
    for (place, &(time, value)) in seconds.filter_map(<[_]>::last).enumerate() {
        let (comma, time) = (if place > 0 { "," } else { "" }, time / unit);
        let _ = if request.has_arrays {
            write!(body, "{comma}[{time},")
        } else {
            write!(body, r#"{comma}"{time}":"#)
        };
        let _ = match value {
            None => body.write_str("null"),
            Some(Value::Float(float)) if float.is_nan() => body.write_str(r#""NaN""#),
            Some(Value::Float(f64::INFINITY)) => body.write_str(r#""Infinity""#),
            Some(Value::Float(f64::NEG_INFINITY)) => body.write_str(r#""-Infinity""#),
            Some(value) => write!(body, "{value}"),
        };
        body.push_str(if request.has_arrays { "]" } else { "" });
    }
    body.push_str(if request.has_arrays { "]}" } else { "}}" });
}
