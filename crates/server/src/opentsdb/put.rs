//! `/api/put`. It answers once the points are on the disk.

use std::fmt::Write;
use std::ops::Range;

use jiter::{Jiter, JiterResult, Peek};
use manylane_tsdb::{Batch, Value};
use serde_json::json;

use super::failure::{ApiFailure, Result};
use super::http::{ApiRequest, ApiResponse};
use super::{TsdbState, times};

/// The most errors that `?details` lists.
const MAX_DETAILS: usize = 10_000;

/// What a body has given. A range is of a point's JSON.
struct ParsedPoints {
    batch: Batch,
    accepted: Vec<Range<usize>>,
    errors: Vec<(Range<usize>, String)>,
    failed: usize,
    /// The texts of the point that is being read, and its tags' places there.
    texts: String,
    tags: Vec<[Range<usize>; 2]>,
}

pub(super) fn answer(call: &ApiRequest, shared: &TsdbState) -> Result<ApiResponse> {
    shared.check_write()?;
    let mut points = ParsedPoints {
        batch: shared.store.batch(),
        accepted: Vec::new(),
        errors: Vec::new(),
        failed: 0,
        texts: String::new(),
        tags: Vec::new(),
    };
    if call.body().trim_ascii().is_empty() {
        return Err(ApiFailure::bad("Missing message content"));
    }
    let mut json = Jiter::new(call.body()).with_allow_inf_nan();
    points
        .read_all(&mut json)
        .map_err(|error| ApiFailure::json(error.description(&json)))?;
    let count = points.accepted.len() + points.failed;
    if count == 0 {
        return Err(ApiFailure::bad("No datapoints found in content"));
    }
    for (place, why) in shared.store.write(&points.batch, true)? {
        points.refuse(points.accepted[place].clone(), why);
    }
    let ParsedPoints {
        mut errors, failed, ..
    } = points;
    errors.sort_by_key(|(place, _)| place.start);
    if failed > 0 {
        shared
            .metrics
            .change(|counts| counts.points_refused += failed as u64);
    }
    if !call.has("details") && !call.has("summary") {
        return errors.first().map_or(Ok((204, String::new())), |(_, why)| {
            let details = format!("The first was: {why}. Add ?details to the URL for all");
            Err(ApiFailure::bad("One or more data points had errors").with_details(details))
        });
    }
    let mut body = format!(r#"{{"success":{},"failed":{failed}"#, count - failed);
    if call.has("sync") || call.has("sync_timeout") {
        body += r#","timeouts":0"#;
    }
    if call.has("details") {
        let error = |(place, why): &(Range<usize>, String)| {
            let text = String::from_utf8_lossy(&call.body()[place.clone()]);
            // A bare NaN is not JSON.
            let is_json = Jiter::new(text.as_bytes()).next_skip().is_ok();
            format!(
                r#"{{"datapoint":{},"error":{}}}"#,
                if is_json {
                    text.into_owned()
                } else {
                    json!(text).to_string()
                },
                json!(why)
            )
        };
        let _ = write!(
            body,
            r#","errors":[{}]"#,
            errors.iter().map(error).collect::<Vec<_>>().join(",")
        );
    }
    Ok((if failed > 0 { 400 } else { 200 }, body + "}"))
}

impl ParsedPoints {
    fn refuse(&mut self, place: Range<usize>, why: String) {
        self.failed += 1;
        if self.errors.len() < MAX_DETAILS {
            self.errors.push((place, why));
        }
    }

    fn read_all(&mut self, json: &mut Jiter<'_>) -> JiterResult<()> {
        if json.peek()? == Peek::Array {
            let mut next = json.known_array()?;
            while next.is_some() {
                self.read(json)?;
                next = json.array_step()?;
            }
        } else {
            self.read(json)?;
        }
        json.finish()
    }

    fn keep(&mut self, text: &str) -> Range<usize> {
        self.texts.push_str(text);
        self.texts.len() - text.len()..self.texts.len()
    }

    /// The next value as text. That of `null` is empty.
    fn text(&mut self, json: &mut Jiter<'_>) -> JiterResult<Range<usize>> {
        Ok(match json.peek()? {
            Peek::String => self.keep(json.known_str()?),
            Peek::Null => json.known_null().map(|()| 0..0)?,
            other => {
                let start = json.current_index();
                json.known_skip(other)?;
                self.keep(&String::from_utf8_lossy(json.slice_to_current(start)))
            }
        })
    }

    fn read(&mut self, json: &mut Jiter<'_>) -> JiterResult<()> {
        let (start, mut fields) = (json.current_index(), [0..0, 0..0, 0..0]);
        self.texts.clear();
        self.tags.clear();
        let mut next = json.next_object_bytes()?;
        while let Some(name) = next {
            match name {
                b"metric" => fields[0] = self.text(json)?,
                b"timestamp" => fields[1] = self.text(json)?,
                b"value" => fields[2] = self.text(json)?,
                b"tags" => self.read_tags(json)?,
                _ => json.next_skip()?,
            }
            next = json.next_key_bytes()?;
        }
        let place = start..json.current_index();
        match self.add(fields) {
            Ok(()) => self.accepted.push(place),
            Err(why) => self.refuse(place, why),
        }
        Ok(())
    }

    fn read_tags(&mut self, json: &mut Jiter<'_>) -> JiterResult<()> {
        if json.peek()? != Peek::Object {
            return json.next_skip();
        }
        let mut next = json.known_object()?;
        while let Some(name) = next {
            let tag = [self.keep(name), self.text(json)?];
            self.tags.push(tag);
            next = json.next_key()?;
        }
        Ok(())
    }

    fn add(&mut self, fields: [Range<usize>; 3]) -> std::result::Result<(), String> {
        let text = |place: &Range<usize>| &self.texts[place.clone()];
        let [metric, timestamp, value] = fields.each_ref().map(text);
        let timestamp = times::timestamp(timestamp).filter(|&timestamp| timestamp > 0);
        let (timestamp, value) = match (timestamp, Value::parse(value.trim_ascii())) {
            _ if metric.is_empty() => Err("Metric name was empty"),
            (None, _) => Err("Invalid timestamp"),
            _ if value.is_empty() => Err("Empty value"),
            _ if self.tags.is_empty() => Err("Missing tags"),
            (_, None) => Err("Unable to parse value to a number"),
            (Some(timestamp), Some(value)) => Ok((timestamp, value)),
        }?;
        let mut tags: Vec<_> = self
            .tags
            .iter()
            .map(|[name, value]| (text(name), text(value)))
            .collect();
        self.batch.push(metric, &mut tags, timestamp, value)
    }
}
