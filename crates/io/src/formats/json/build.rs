//! Gathers JSON values into arrays of a given type.

use std::sync::Arc;

use datafusion::arrow::array::builder::NullBufferBuilder;
use datafusion::arrow::array::{ArrayRef, ListArray, StructArray};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::datatypes::{DataType, FieldRef, Fields};
use datafusion::common::Result;
use jiter::{Jiter, Peek};
use manylane_common::types::sql_type;

use super::RowError;
use super::inference::KeyIndex;
use crate::formats::cells::column::{CellFormat, ColumnBuilder};
use crate::formats::excerpt;

enum ValueBuilder {
    Cell(ColumnBuilder),
    List {
        field: FieldRef,
        item: Box<ValueBuilder>,
        offsets: Vec<i32>,
        nulls: NullBufferBuilder,
    },
    Object(ObjectBuilder, NullBufferBuilder),
}

pub(super) struct ObjectBuilder {
    fields: Fields,
    keys: KeyIndex,
    /// Each with the number of objects that it has a value for.
    members: Vec<(ValueBuilder, usize)>,
    pub len: usize,
}

impl ObjectBuilder {
    pub(super) fn new(fields: &Fields, cell_format: &CellFormat) -> Result<Self> {
        let mut keys = KeyIndex::default();
        let member = |field: &FieldRef| {
            keys.push(field.name());
            Ok((ValueBuilder::new(field.data_type(), cell_format)?, 0))
        };
        Ok(Self {
            members: fields.iter().map(member).collect::<Result<_>>()?,
            fields: fields.clone(),
            keys,
            len: 0,
        })
    }

    /// Takes the object that `json` is at, and passes over the keys that are not wanted.
    pub(super) fn push(&mut self, json: &mut Jiter<'_>) -> Result<(), RowError> {
        let mut next = json.known_object()?.map(|name| self.keys.find(name, 0));
        let mut likely = 0;
        while let Some(found) = next {
            let peek = json.peek()?;
            if let Some(place) = found {
                let ((member, len), name) = (&mut self.members[place], &self.keys.names[place]);
                if *len > self.len {
                    return Err(RowError::at(
                        json,
                        format!("an object has the key {name} twice"),
                    ));
                }
                member.push(json, peek, name)?;
                (*len, likely) = (*len + 1, place + 1);
            } else {
                json.known_skip(peek)?;
            }
            next = json.next_key()?.map(|name| self.keys.find(name, likely));
        }
        self.end_row();
        Ok(())
    }

    fn end_row(&mut self) {
        self.len += 1;
        for (member, len) in self.members.iter_mut().filter(|(_, len)| *len < self.len) {
            member.push_null();
            *len += 1;
        }
    }

    /// The members of the objects since the last call.
    pub(super) fn finish(&mut self) -> Result<Vec<ArrayRef>> {
        self.len = 0;
        let finish = |(member, len): &mut (ValueBuilder, usize)| {
            *len = 0;
            member.finish()
        };
        self.members.iter_mut().map(finish).collect()
    }
}

impl ValueBuilder {
    fn new(ty: &DataType, cell_format: &CellFormat) -> Result<Self> {
        Ok(match ty {
            DataType::List(field) => Self::List {
                item: Box::new(Self::new(field.data_type(), cell_format)?),
                field: field.clone(),
                offsets: vec![0],
                nulls: NullBufferBuilder::new(0),
            },
            DataType::Struct(fields) => Self::Object(
                ObjectBuilder::new(fields, cell_format)?,
                NullBufferBuilder::new(0),
            ),
            _ => Self::Cell(ColumnBuilder::new(ty, cell_format.clone())?),
        })
    }

    fn push_null(&mut self) {
        match self {
            Self::Cell(column) => column.push_null(),
            Self::List { offsets, nulls, .. } => {
                offsets.push(offsets[offsets.len() - 1]);
                nulls.append_null();
            }
            Self::Object(object, nulls) => {
                object.end_row();
                nulls.append_null();
            }
        }
    }

    /// `name` is the key that the value lies under.
    fn push(&mut self, json: &mut Jiter<'_>, peek: Peek, name: &str) -> Result<(), RowError> {
        match (&mut *self, peek) {
            (_, Peek::Null) => {
                json.known_null()?;
                self.push_null();
            }
            (Self::Cell(column), _) => {
                let start = json.current_index();
                let fits = match peek {
                    Peek::String => column.push(json.known_str()?),
                    _ => {
                        json.known_skip(peek)?;
                        column.push(&String::from_utf8_lossy(json.slice_to_current(start)))
                    }
                };
                if !fits {
                    let value = excerpt(&String::from_utf8_lossy(json.slice_to_current(start)));
                    let ty = sql_type(column.data_type());
                    return Err(RowError::at(
                        json,
                        format!("{name} has {value}, which is no {ty}"),
                    ));
                }
            }
            (
                Self::List {
                    item,
                    offsets,
                    nulls,
                    ..
                },
                Peek::Array,
            ) => {
                let (mut end, mut next) = (offsets[offsets.len() - 1], json.known_array()?);
                while let Some(peek) = next {
                    item.push(json, peek, name)?;
                    (end, next) = (end + 1, json.array_step()?);
                }
                offsets.push(end);
                nulls.append_non_null();
            }
            (Self::Object(object, nulls), Peek::Object) => {
                object.push(json)?;
                nulls.append_non_null();
            }
            _ => {
                return Err(RowError::at(
                    json,
                    format!("{name} has another shape than in the rows that gave its type"),
                ));
            }
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<ArrayRef> {
        Ok(match self {
            Self::Cell(column) => column.finish()?,
            Self::List {
                field,
                item,
                offsets,
                nulls,
            } => {
                let offsets = OffsetBuffer::new(std::mem::replace(offsets, vec![0]).into());
                Arc::new(ListArray::try_new(
                    field.clone(),
                    offsets,
                    item.finish()?,
                    nulls.finish(),
                )?)
            }
            Self::Object(object, nulls) => Arc::new(StructArray::try_new(
                object.fields.clone(),
                object.finish()?,
                nulls.finish(),
            )?),
        })
    }
}
