//! What `/api/query` is asked, from a URL or from JSON. Unknown fields are ignored.

use chrono_tz::Tz;
use jiter::JsonValue;
use manylane_tsdb::{Aggregator, Downsample, Fill, Filter, Interval, Query, Rate};

use super::failure::{ApiFailure, Result};
use super::http::ApiRequest;
use super::times;

/// The most sub-queries of a request, and the most filters of each.
const MAX_PARTS: usize = 100;

pub(super) struct QueryRequest {
    /// The start and the end, in milliseconds.
    pub times: [i64; 2],
    pub zone: Tz,
    /// Each with the text of its downsample.
    pub queries: Vec<(Query, Option<String>)>,
    pub has_milliseconds: bool,
    pub shows_queries: bool,
    pub has_arrays: bool,
}

/// A JSON object, in which `null` and empty text stand for an absent field.
#[derive(Clone, Copy)]
pub(super) struct Fields<'a>(&'a [(std::borrow::Cow<'a, str>, JsonValue<'a>)]);

pub(super) fn parse_json(body: &[u8]) -> Result<JsonValue<'_>> {
    JsonValue::parse(body, false).map_err(|error| ApiFailure::json(error.description(body)))
}

fn text_of(name: &str, value: &JsonValue<'_>) -> Result<String> {
    match value {
        JsonValue::Str(text) => Ok(text.to_string()),
        JsonValue::Int(number) => Ok(number.to_string()),
        JsonValue::BigInt(number) => Ok(number.to_string()),
        JsonValue::Float(number) => Ok(number.to_string()),
        JsonValue::Bool(flag) => Ok(flag.to_string()),
        _ => Err(ApiFailure::json(format!("{name} must be text or a number"))),
    }
}

impl<'a> Fields<'a> {
    pub fn of(name: &str, value: &'a JsonValue<'a>) -> Result<Self> {
        match value {
            JsonValue::Object(fields) => Ok(Self(fields)),
            _ => Err(ApiFailure::json(format!("{name} must be an object"))),
        }
    }

    /// With its place among the fields.
    fn find(self, name: &str) -> Option<(usize, &'a JsonValue<'a>)> {
        let place = self.0.iter().rposition(|(own, _)| own == name)?;
        match &self.0[place].1 {
            JsonValue::Null => None,
            JsonValue::Str(text) if text.is_empty() => None,
            value => Some((place, value)),
        }
    }

    pub fn text(self, name: &str) -> Result<Option<String>> {
        self.find(name)
            .map(|(_, value)| text_of(name, value))
            .transpose()
    }

    fn flag(self, name: &str) -> Result<bool> {
        match self.text(name)?.as_deref() {
            Some("true" | "1") => Ok(true),
            Some("false" | "0") | None => Ok(false),
            _ => Err(ApiFailure::json(format!("{name} must be true or false"))),
        }
    }

    fn object(self, name: &str) -> Result<Self> {
        self.find(name)
            .map_or(Ok(Self(&[])), |(_, value)| Self::of(name, value))
    }

    pub fn objects(self, name: &str) -> Result<Vec<Self>> {
        match self.find(name) {
            None => Ok(Vec::new()),
            Some((_, JsonValue::Array(items))) => at_most(
                name,
                items
                    .iter()
                    .map(|item| Self::of(&format!("each of {name}"), item)),
            ),
            _ => Err(ApiFailure::json(format!("{name} must be an array"))),
        }
    }
}

fn at_most<T>(name: &str, items: impl Iterator<Item = Result<T>>) -> Result<Vec<T>> {
    let items: Vec<T> = items.take(MAX_PARTS + 1).collect::<Result<_>>()?;
    match items.len() > MAX_PARTS {
        true => Err(ApiFailure::new(
            413,
            format!("There may be at most {MAX_PARTS} {name}"),
        )),
        false => Ok(items),
    }
}

impl QueryRequest {
    pub fn read(call: &ApiRequest) -> Result<Self> {
        let json = (!call.body().is_empty())
            .then(|| parse_json(call.body()))
            .transpose()?;
        let fields = json
            .as_ref()
            .map(|json| Fields::of("the body", json))
            .transpose()?;
        let text = |name: &str, parameter: &str| match fields {
            Some(fields) => fields.text(name),
            None => Ok(call
                .get(parameter)
                .filter(|text| !text.is_empty())
                .map(str::to_owned)),
        };
        let flag = |name: &str, parameter: &str| {
            Ok::<_, ApiFailure>(
                call.has(parameter) || fields.map_or(Ok(false), |fields| fields.flag(name))?,
            )
        };
        let zone = text("timezone", "tz")?.map_or(Ok(Tz::UTC), |name| {
            name.parse()
                .map_err(|_| ApiFailure::bad(format!("Invalid timezone name: {name}")))
        })?;
        let (now, start) = (
            manylane_tsdb::now(),
            text("start", "start")?.ok_or_else(|| ApiFailure::bad("Missing start time"))?,
        );
        let (start, end) = (
            times::time(&start, now, zone)?,
            text("end", "end")?.map_or(Ok(now), |end| times::time(&end, now, zone))?,
        );
        if end <= start {
            return Err(ApiFailure::bad(format!(
                "End time [{end}] must be greater than the start time [{start}]"
            )));
        }
        if flag("delete", "delete")? {
            return Err(ApiFailure::bad("Deleting data is not enabled"));
        }
        let is_calendar = flag("useCalendar", "use_calendar")?;
        let queries = match fields {
            Some(fields) => fields
                .objects("queries")?
                .into_iter()
                .map(|fields| from_json(fields, is_calendar))
                .collect::<Result<_>>()?,
            None => at_most(
                "queries",
                call.all("m").map(|text| from_url(text, is_calendar)),
            )?,
        };
        if queries.is_empty() {
            return Err(ApiFailure::bad("Missing queries"));
        }
        Ok(Self {
            times: [start, end],
            has_milliseconds: flag("msResolution", "ms")?,
            shows_queries: flag("showQuery", "show_query")?,
            has_arrays: call.has("arrays") && call.get("arrays") != Some("false"),
            zone,
            queries,
        })
    }
}

fn aggregator(name: Option<&str>) -> Result<Aggregator> {
    let name = name
        .filter(|name| !name.is_empty())
        .ok_or_else(|| ApiFailure::bad("Missing the aggregation function"))?;
    Ok(Aggregator::named(name)?)
}

fn metric(name: Option<&str>) -> Result<String> {
    let name = name.filter(|name| !name.is_empty());
    name.map(str::to_owned)
        .ok_or_else(|| ApiFailure::bad("Missing the metric; queries by tsuid are not supported"))
}

fn from_json(fields: Fields<'_>, is_calendar: bool) -> Result<(Query, Option<String>)> {
    let aggregator = aggregator(fields.text("aggregator")?.as_deref())?;
    let tag = |(tag, value): &(std::borrow::Cow<'_, str>, JsonValue<'_>)| {
        Ok(Filter::parse(tag, &text_of(tag, value)?, true)?)
    };
    let tags = at_most("tags", fields.object("tags")?.0.iter().map(tag))?;
    let filter = |filter: Fields<'_>| {
        let [kind, tag, text] =
            ["type", "tagk", "filter"].map(|name| filter.text(name).map(Option::unwrap_or_default));
        Ok(Filter::new(&kind?, &tag?, &text?, filter.flag("groupBy")?)?)
    };
    let filters: Vec<_> = fields
        .objects("filters")?
        .into_iter()
        .map(filter)
        .collect::<Result<_>>()?;
    let place = |name| fields.find(name).map(|(place, _)| place);
    let takes_tags = filters.is_empty() || !tags.is_empty() && place("tags") > place("filters");
    let (options, sampling) = (fields.object("rateOptions")?, fields.text("downsample")?);
    let (most, reset) = (options.text("counterMax")?, options.text("resetValue")?);
    let rate = rate(
        options.flag("counter")?,
        options.flag("dropResets")?,
        most.as_deref(),
        reset.as_deref(),
    )?;
    let query = Query {
        metric: metric(fields.text("metric")?.as_deref())?,
        filters: if takes_tags { tags } else { filters },
        has_explicit_tags: fields.flag("explicitTags")?,
        downsample: sampling
            .as_deref()
            .map(|text| downsample(text, is_calendar))
            .transpose()?,
        rate: fields.flag("rate")?.then_some(rate),
        aggregator,
    };
    Ok((query, sampling))
}

/// Cuts `text` at each `separator` outside brackets.
fn split(text: &str, separator: char) -> impl Iterator<Item = &str> {
    let (mut depth, mut is_escaped) = (0, false);
    text.split_inclusive(move |next| {
        let is_cut = depth == 0 && next == separator;
        match next {
            _ if std::mem::take(&mut is_escaped) => return false,
            '\\' => is_escaped = true,
            '{' | '(' => depth += 1,
            '}' | ')' => depth -= 1,
            _ => {}
        }
        is_cut || separator == '}' && next == '}' && depth == 0
    })
    .map(move |part| part.strip_suffix(separator).unwrap_or(part))
}

/// The name before any braces, and the pairs within each two.
pub(super) type Braced<'a> = (&'a str, Vec<Vec<(&'a str, &'a str)>>);

pub(super) fn braced(text: &str) -> Result<Braced<'_>> {
    let (name, rest) = text.split_at(text.find('{').unwrap_or(text.len()));
    let invalid = || {
        ApiFailure::bad(format!("Invalid tags: {rest}"))
            .with_details("Write them as {name=value,name=value}")
    };
    let mut lists = Vec::new();
    for list in split(rest, '}') {
        let pairs = split(
            list.strip_prefix('{')
                .filter(|_| rest.ends_with('}'))
                .ok_or_else(invalid)?,
            ',',
        );
        lists.push(at_most(
            "filters",
            pairs.map(|pair| pair.trim().split_once('=').ok_or_else(invalid)),
        )?);
        if lists.len() > 2 {
            return Err(invalid());
        }
    }
    Ok((name, lists))
}

fn from_url(text: &str, is_calendar: bool) -> Result<(Query, Option<String>)> {
    let parts: Vec<&str> = split(text, ':').collect();
    let [first, middle @ .., last] = &parts[..] else {
        return Err(ApiFailure::bad(format!("Not enough parts in m={text}"))
            .with_details("Write at least aggregator:metric"));
    };
    let (name, lists) = braced(last)?;
    let filters = lists.iter().zip([true, false]).flat_map(|(pairs, groups)| {
        pairs
            .iter()
            .map(move |(tag, text)| Filter::parse(tag, text, groups))
    });
    let mut query = Query {
        aggregator: aggregator(Some(first))?,
        metric: metric(Some(name))?,
        filters: filters.collect::<manylane_tsdb::Result<_>>()?,
        has_explicit_tags: false,
        downsample: None,
        rate: None,
    };
    let mut sampling = None;
    for &part in middle {
        match part.strip_prefix("rate") {
            _ if part == "explicit_tags" => query.has_explicit_tags = true,
            Some("") => query.rate = Some(rate(false, false, None, None)?),
            Some(options) => {
                let options = options
                    .strip_prefix('{')
                    .and_then(|options| options.strip_suffix('}'));
                let options: Vec<_> = options
                    .into_iter()
                    .flat_map(|options| options.split(',').map(str::trim))
                    .collect();
                let (Some(&kind @ ("" | "counter" | "dropcounter")), ..=3) =
                    (options.first(), options.len())
                else {
                    return Err(ApiFailure::bad(format!("Invalid rate options: {part}"))
                        .with_details("Write rate{counter,max,reset}"));
                };
                query.rate = Some(rate(
                    !kind.is_empty(),
                    kind == "dropcounter",
                    options.get(1).copied(),
                    options.get(2).copied(),
                )?);
            }
            None => {
                (query.downsample, sampling) =
                    (Some(downsample(part, is_calendar)?), Some(part.to_owned()))
            }
        }
    }
    Ok((query, sampling))
}

fn rate(
    is_counter: bool,
    drops_resets: bool,
    most: Option<&str>,
    reset: Option<&str>,
) -> Result<Rate> {
    // JavaScript rounds the greatest integer up, and the cast brings it back.
    let number =
        |name: &str, text: Option<&str>, absent: i64| match text.filter(|text| !text.is_empty()) {
            None => Ok(absent),
            Some(text) => {
                let rounded = || {
                    text.parse()
                        .ok()
                        .filter(|float: &f64| float.abs() <= i64::MAX as f64)
                        .map(|float| float as i64)
                };
                text.parse().ok().or_else(rounded).ok_or_else(|| {
                    ApiFailure::bad(format!(
                        "The {name} of a rate must be a 64-bit integer, and is {text}"
                    ))
                })
            }
        };
    Ok(Rate {
        counter_max: number("counterMax", most, i64::MAX)?,
        reset_value: number("resetValue", reset, 0)?,
        is_counter,
        drops_resets,
    })
}

fn downsample(text: &str, is_calendar: bool) -> Result<Downsample> {
    let invalid = || {
        ApiFailure::bad(format!("Invalid downsampling specifier: {text}"))
            .with_details("Write it as 1m-avg or 10s-sum-zero")
    };
    let mut parts = text.splitn(3, '-');
    let (length, name) = parts.next().zip(parts.next()).ok_or_else(invalid)?;
    let interval = match times::duration(length.strip_suffix('c').unwrap_or(length)) {
        None if length.trim_start_matches(|next: char| next.is_ascii_digit()) == "all" => {
            Interval::All
        }
        None => return Err(invalid()),
        Some((count, unit)) if is_calendar || length.ends_with('c') => {
            Interval::Calendar(count, unit)
        }
        Some((count, unit)) => Interval::Fixed(count, unit),
    };
    let fill = match &*parts.next().unwrap_or("none").to_ascii_lowercase() {
        "none" => Fill::None,
        "zero" => Fill::Zero,
        "nan" => Fill::Nan,
        "null" => Fill::Null,
        other => {
            return Err(ApiFailure::bad(format!("No such fill policy: {other}"))
                .with_details("There are none, zero, nan and null"));
        }
    };
    Ok(Downsample {
        interval,
        aggregator: Aggregator::named(name)?,
        fill,
    })
}
