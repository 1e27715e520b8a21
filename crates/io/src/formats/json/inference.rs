//! Infers the type that holds all the values at one path in a file's rows.

use std::collections::HashMap;

use datafusion::arrow::datatypes::{DataType, Field, Fields};
use jiter::{Jiter, Peek};

use super::{MAX_JSON_DEPTH, RowError};
use crate::formats::MAX_COLUMNS;
use crate::formats::cells::digits::DoubleFit;
use crate::formats::cells::number::DecimalMark;
use crate::formats::cells::observed::ObservedTypes;

/// An object within a row that has more keys than this is a map, and stays JSON text.
const MAX_MEMBERS: usize = 1000;

#[derive(Clone, Debug, Default)]
pub(super) enum JsonType {
    #[default]
    Null,
    Scalar(ObservedTypes, DoubleFit),
    List(Box<JsonType>),
    Object(JsonMembers),
    /// No type holds all the values.
    Mixed,
}

/// Names with their places. Rows mostly have their keys in one order, so the next place is tried first.
#[derive(Clone, Debug, Default)]
pub(super) struct KeyIndex {
    pub names: Vec<String>,
    places: HashMap<String, usize>,
}

impl KeyIndex {
    #[inline]
    pub(super) fn find(&self, name: &str, likely: usize) -> Option<usize> {
        match self.names.get(likely).is_some_and(|known| known == name) {
            true => Some(likely),
            false => self.places.get(name).copied(),
        }
    }

    pub(super) fn push(&mut self, name: &str) -> usize {
        self.places.insert(name.to_owned(), self.names.len());
        self.names.push(name.to_owned());
        self.names.len() - 1
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct JsonMembers {
    pub keys: KeyIndex,
    pub types: Vec<JsonType>,
}

impl JsonMembers {
    fn place(&mut self, name: &str, likely: usize) -> usize {
        self.keys.find(name, likely).unwrap_or_else(|| {
            self.types.push(JsonType::Null);
            self.keys.push(name)
        })
    }

    /// Takes in the object that `json` is at, which lies so deep.
    pub(super) fn add(&mut self, json: &mut Jiter<'_>, depth: usize) -> Result<(), RowError> {
        let mut next = json.known_object()?.map(|name| self.place(name, 0));
        while let Some(place) = next {
            if place >= MAX_COLUMNS && depth == 1 {
                return Err(RowError::at(
                    json,
                    format!("the rows have more than the limit of {MAX_COLUMNS} keys"),
                ));
            }
            let peek = json.peek()?;
            self.types[place].add(json, peek, depth)?;
            next = json.next_key()?.map(|name| self.place(name, place + 1));
        }
        Ok(())
    }

    pub(super) fn merge(&mut self, later: Self) {
        for (likely, (name, ty)) in later.keys.names.iter().zip(later.types).enumerate() {
            let place = self.place(name, likely);
            self.types[place].merge(ty);
        }
    }

    /// The keys at every depth.
    pub(super) fn count(&self) -> usize {
        fn within(ty: &JsonType) -> usize {
            match ty {
                JsonType::List(item) => within(item),
                JsonType::Object(members) => members.count(),
                _ => 0,
            }
        }
        self.types.iter().map(|ty| within(ty).max(1)).sum()
    }

    pub(super) fn fields(&self) -> Fields {
        let members = self.keys.names.iter().zip(&self.types);
        members
            .map(|(name, ty)| Field::new(name, ty.data_type(), true))
            .collect()
    }
}

impl JsonType {
    fn add(&mut self, json: &mut Jiter<'_>, peek: Peek, depth: usize) -> Result<(), RowError> {
        let mut first_fit = DoubleFit::default();
        let observed = match peek {
            Peek::Null => return Ok(json.known_null()?),
            Peek::Array | Peek::Object => return self.add_nested(json, peek, depth + 1),
            Peek::True | Peek::False => json.known_bool(peek).map(|_| ObservedTypes::BOOLEAN)?,
            Peek::String => ObservedTypes::of_string(json.known_str()?),
            _ => {
                let text =
                    simdutf8::basic::from_utf8(json.known_number_bytes(peek)?).unwrap_or_default();
                let observed = ObservedTypes::of_json_number(text);
                if observed.has(ObservedTypes::LONG) {
                    let fit = if let Self::Scalar(_, fit) = self {
                        fit
                    } else {
                        &mut first_fit
                    };
                    fit.add(text, text.as_bytes());
                }
                observed
            }
        };
        self.merge(Self::Scalar(observed, first_fit));
        Ok(())
    }

    fn add_nested(
        &mut self,
        json: &mut Jiter<'_>,
        peek: Peek,
        depth: usize,
    ) -> Result<(), RowError> {
        if depth > MAX_JSON_DEPTH {
            return Err(RowError::at(
                json,
                format!("it nests deeper than the limit of {MAX_JSON_DEPTH} levels"),
            ));
        }
        match (&mut *self, peek) {
            (Self::List(item), Peek::Array) => {
                let mut next = json.known_array()?;
                while let Some(peek) = next {
                    item.add(json, peek, depth)?;
                    next = json.array_step()?;
                }
            }
            (Self::Object(members), Peek::Object) => {
                members.add(json, depth)?;
                if members.types.len() > MAX_MEMBERS {
                    *self = Self::Mixed;
                }
            }
            _ => {
                let mut own = match peek {
                    Peek::Array => Self::List(Box::default()),
                    _ => Self::Object(JsonMembers::default()),
                };
                own.add_nested(json, peek, depth)?;
                self.merge(own);
            }
        }
        Ok(())
    }

    #[inline]
    fn merge(&mut self, later: Self) {
        match (&mut *self, later) {
            (Self::Scalar(observed, fit), Self::Scalar(later, later_fit)) => {
                *observed |= later;
                fit.merge(later_fit);
            }
            (_, Self::Null) => {}
            (Self::Null, later) => *self = later,
            (Self::List(item), Self::List(later)) => item.merge(*later),
            (Self::Object(members), Self::Object(later)) => {
                members.merge(later);
                if members.types.len() > MAX_MEMBERS {
                    *self = Self::Mixed;
                }
            }
            _ => *self = Self::Mixed,
        }
    }

    /// What it is read as and why, if that is not what its numbers suggest.
    pub(super) fn surprise(&self) -> Option<&'static str> {
        match self {
            Self::Scalar(observed, fit) if observed.is_typed() && fit.is_near() => {
                Some("DOUBLE, which changes the last of 17 digits in a few values")
            }
            Self::Scalar(observed, _)
                if observed.has(ObservedTypes::NUMBER) && self.data_type().is_string() =>
            {
                Some(match observed.is_typed() {
                    true => "text, since neither DOUBLE nor DECIMAL holds all its digits",
                    false => "text, since it has both numbers and other values",
                })
            }
            _ => None,
        }
    }

    /// Whether a double would change a number at some depth.
    pub(super) fn has_long_numbers(&self) -> bool {
        match self {
            Self::Scalar(_, fit) => !fit.holds(),
            Self::List(item) => item.has_long_numbers(),
            Self::Object(members) => members.types.iter().any(Self::has_long_numbers),
            Self::Null | Self::Mixed => false,
        }
    }

    fn data_type(&self) -> DataType {
        match self {
            Self::Scalar(observed, fit) => observed.with_fit(*fit).data_type(DecimalMark::Point),
            Self::List(item) => DataType::new_list(item.data_type(), true),
            Self::Object(members) if !members.types.is_empty() => {
                DataType::Struct(members.fields())
            }
            _ => DataType::Utf8View,
        }
    }
}
