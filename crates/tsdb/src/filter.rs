//! OpenTSDB's filters on tags.

use std::collections::BTreeSet;

use regex::RegexBuilder;

use crate::{Error, Result};

/// The name of each type of filter, an example of its text, and what it keeps.
pub const FILTERS: [[&str; 3]; 8] = [
    [
        "literal_or",
        "web01|web02",
        "Series whose tag has one of these values.",
    ],
    [
        "iliteral_or",
        "web01|WEB02",
        "Series whose tag has one of these values, in any letter case.",
    ],
    [
        "not_literal_or",
        "web01|web02",
        "Series that have the tag, with none of these values.",
    ],
    [
        "not_iliteral_or",
        "web01|WEB02",
        "Series that have the tag, with none of these values in any letter case.",
    ],
    [
        "wildcard",
        "web*",
        "Series whose tag fits this pattern, in which * is any text.",
    ],
    [
        "iwildcard",
        "WEB*",
        "Series whose tag fits this pattern in any letter case. * is any text.",
    ],
    [
        "regexp",
        "^web[0-9]+$",
        "Series in whose tag this regular expression is found.",
    ],
    ["not_key", "", "Series without the tag."],
];

/// The most memory for a compiled pattern.
const PATTERN_BYTES: usize = 1 << 20;

/// A condition on one tag of a series.
#[derive(Clone, Debug)]
pub struct Filter {
    /// One of [`FILTERS`].
    pub kind: &'static str,
    /// The tag's name.
    pub tag: String,
    /// What the tag's value is compared with.
    pub text: String,
    /// Whether each value of the tag has a group of its own.
    pub groups: bool,
}

/// A filter that is ready for use. A pattern may take long to compile, and much memory.
#[derive(Debug)]
pub(crate) enum CompiledFilter {
    Listed {
        values: BTreeSet<String>,
        folds_case: bool,
        is_wanted: bool,
    },
    Pattern(regex::Regex),
    Absent,
}

impl Filter {
    /// # Errors
    /// If `kind` is none of [`FILTERS`], or lacks a `tag` or a `text`.
    pub fn new(kind: &str, tag: &str, text: &str, groups: bool) -> Result<Self> {
        let Some(&[kind, ..]) = FILTERS.iter().find(|filter| filter[0] == kind) else {
            return Err(Error::Invalid(format!(
                "Could not find a tag value filter of the type: {kind}"
            )));
        };
        let filter = Self {
            kind,
            tag: tag.to_owned(),
            text: text.to_owned(),
            groups,
        };
        match (kind, text) {
            _ if tag.is_empty() => Err(filter.invalid("it names no tag")),
            ("not_key", "") => Ok(filter),
            ("not_key", _) => Err(filter.invalid("its text must be empty")),
            (_, "") => Err(filter.invalid("its text is empty")),
            _ => Ok(filter),
        }
    }

    /// A filter in its short form: `*`, `a|b`, `web*` or `type(text)`.
    ///
    /// # Errors
    /// As [`new`](Self::new).
    pub fn parse(tag: &str, text: &str, groups: bool) -> Result<Self> {
        let (kind, text) = match text.strip_suffix(')').and_then(|call| call.split_once('(')) {
            Some(call) => call,
            None if text == "*" => ("wildcard", text),
            None if text.contains('*') => ("iwildcard", text),
            None => ("literal_or", text),
        };
        Self::new(kind, tag, text, groups)
    }

    fn invalid(&self, why: &str) -> Error {
        Error::Invalid(format!(
            "Invalid filter {}={}({}): {why}",
            self.tag, self.kind, self.text
        ))
    }

    pub(crate) fn test(&self) -> Result<CompiledFilter> {
        let pattern = |pattern: &str| {
            let built = RegexBuilder::new(pattern)
                .case_insensitive(self.kind == "iwildcard")
                .size_limit(PATTERN_BYTES)
                .build();
            built
                .map(CompiledFilter::Pattern)
                .map_err(|error| self.invalid(error.to_string().lines().last().unwrap_or_default()))
        };
        match self.kind {
            "not_key" => Ok(CompiledFilter::Absent),
            "regexp" => pattern(&self.text),
            "wildcard" | "iwildcard" => {
                let parts: Vec<_> = self.text.split('*').map(regex::escape).collect();
                pattern(&format!("^{}$", parts.join(".*")))
            }
            kind => {
                let folds_case = kind.ends_with("iliteral_or");
                let values = self.text.split('|').map(str::trim);
                Ok(CompiledFilter::Listed {
                    values: values
                        .map(if folds_case {
                            str::to_lowercase
                        } else {
                            str::to_owned
                        })
                        .collect(),
                    is_wanted: !kind.starts_with("not_"),
                    folds_case,
                })
            }
        }
    }
}

impl CompiledFilter {
    /// The only values that it keeps, if it lists them.
    pub fn values(&self) -> Option<&BTreeSet<String>> {
        match self {
            Self::Listed {
                values,
                folds_case: false,
                is_wanted: true,
            } => Some(values),
            _ => None,
        }
    }

    /// Whether it keeps a series whose tag has this value, or that lacks the tag.
    pub fn keeps(&self, value: Option<&str>) -> bool {
        match (self, value) {
            (Self::Absent, _) => value.is_none(),
            (_, None) => false,
            (Self::Pattern(pattern), Some(value)) => pattern.is_match(value),
            (
                Self::Listed {
                    values,
                    folds_case,
                    is_wanted,
                },
                Some(value),
            ) => {
                let is_listed = if *folds_case {
                    values.contains(&value.to_lowercase())
                } else {
                    values.contains(value)
                };
                is_listed == *is_wanted
            }
        }
    }
}
