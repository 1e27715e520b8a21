//! Hive partitioning: folders named `key=value`, as columns.

use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::{Result, ScalarValue, plan_err};
use percent_encoding::percent_decode_str;

use super::listing::ListedFile;

/// Hive's name for the folder of the rows whose key is NULL.
pub(crate) const NULL_KEY: &str = "__HIVE_DEFAULT_PARTITION__";

fn decode(text: &str) -> String {
    percent_decode_str(text)
        .decode_utf8()
        .unwrap_or(text.into())
        .into_owned()
}

/// The keys and values that the names of `folders` have.
pub(crate) fn pairs<'a>(
    folders: impl Iterator<Item = &'a str>,
) -> impl Iterator<Item = (String, Option<String>)> {
    let pairs = folders.filter_map(|folder| folder.split_once('='));
    pairs.map(|(key, value)| (decode(key), (value != NULL_KEY).then(|| decode(value))))
}

/// Those above `file`, but for any that the files have as `columns`.
fn keys(file: &ListedFile, columns: &Schema) -> Vec<(String, Option<String>)> {
    pairs(file.folders.iter().map(String::as_str))
        .filter(|(key, _)| columns.column_with_name(key).is_none())
        .collect()
}

pub(super) fn names(file: &ListedFile) -> Vec<String> {
    let keys = keys(file, &Schema::empty());
    keys.into_iter().map(|(key, _)| key).collect()
}

/// A key is a number or a date if all its values are written as one would be.
pub(super) fn fields(files: &[ListedFile], columns: &Schema) -> Vec<Field> {
    let all: Vec<_> = files.iter().map(|file| keys(file, columns)).collect();
    let field = |(place, (key, _)): (usize, &(String, _))| {
        let values = all.iter().filter_map(|keys| keys.get(place)?.1.as_ref());
        let fits = |ty: &DataType| {
            let read = |text: &String| ScalarValue::try_from_string(text.clone(), ty);
            let is_exact = |text: &String| read(text).is_ok_and(|value| value.to_string() == *text);
            values.clone().next().is_some() && values.clone().all(is_exact)
        };
        let types = [DataType::Int64, DataType::Date32, DataType::Boolean];
        Field::new(
            key,
            types.into_iter().find(fits).unwrap_or(DataType::Utf8View),
            true,
        )
    };
    all[0].iter().enumerate().map(field).collect()
}

pub(super) fn values(
    file: &ListedFile,
    columns: &Schema,
    fields: &[Field],
) -> Result<Vec<ScalarValue>> {
    let keys = keys(file, columns);
    if !keys
        .iter()
        .map(|(key, _)| key)
        .eq(fields.iter().map(Field::name))
    {
        return plan_err!(
            "'{}' is not under the same key=value folders as the first file",
            file.name
        );
    }
    let value = |((_, text), field): ((_, Option<String>), &Field)| match text {
        Some(text) => ScalarValue::try_from_string(text, field.data_type()),
        None => ScalarValue::try_new_null(field.data_type()),
    };
    keys.into_iter().zip(fields).map(value).collect()
}
