//! The constants that options are given as.

use datafusion::common::{Result, plan_datafusion_err, plan_err};
use datafusion::sql::sqlparser::ast::{Expr, Value};

/// An option's name, in lower case, and its value.
pub struct OptionValue<'a>(pub String, pub &'a Expr);

impl OptionValue<'_> {
    fn refuse<T>(&self, wanted: &str) -> Result<T> {
        plan_err!("{} must be {wanted}, not {}", self.0, self.1)
    }

    /// A string, or a bare word or number.
    pub fn text(&self) -> Result<String> {
        match self.1 {
            Expr::Identifier(word) => Ok(word.value.clone()),
            Expr::Value(value) => match &value.value {
                Value::Number(digits, _) => Ok(digits.clone()),
                Value::Boolean(boolean) => Ok(boolean.to_string()),
                other => other
                    .clone()
                    .into_string()
                    .map_or_else(|| self.refuse("text in quotes"), Ok),
            },
            _ => self.refuse("text in quotes"),
        }
    }

    /// `true` or `1`, `false` or `0`, in any letter case.
    pub fn boolean(&self) -> Result<bool> {
        match self.text().map(|text| text.to_lowercase()).as_deref() {
            Ok("true" | "1") => Ok(true),
            Ok("false" | "0") => Ok(false),
            _ => self.refuse("true or false"),
        }
    }

    /// A whole number that is not negative.
    pub fn count(&self) -> Result<usize> {
        let count = self.text().ok().and_then(|text| text.parse().ok());
        count.map_or_else(|| self.refuse("a whole number, and not negative"), Ok)
    }

    /// One character, or none for `''`. A tab may be written `'\t'`.
    pub fn character(&self) -> Result<Option<u8>> {
        match self.text()?.as_bytes() {
            [] => Ok(None),
            b"\\t" => Ok(Some(b'\t')),
            &[byte] if !matches!(byte, b'\n' | b'\r') => Ok(Some(byte)),
            _ => self.refuse("one ASCII character"),
        }
    }

    /// One character, which cannot be left out.
    pub fn delimiter(&self) -> Result<u8> {
        self.character()?
            .ok_or_else(|| plan_datafusion_err!("{} cannot be empty", self.0))
    }

    /// One text, or several in brackets.
    pub fn texts(&self) -> Result<Vec<String>> {
        let items = match self.1 {
            Expr::Array(array) => &array.elem[..],
            Expr::Tuple(items) => items,
            Expr::Nested(item) => std::slice::from_ref(&**item),
            item => std::slice::from_ref(item),
        };
        items
            .iter()
            .map(|item| OptionValue(self.0.clone(), item).text())
            .collect()
    }

    /// The keys and values of `{'key': 'value'}`, in order.
    pub fn pairs(&self) -> Result<Vec<(String, String)>> {
        let Expr::Dictionary(fields) = self.1 else {
            return self.refuse("like {'zip': 'VARCHAR'}");
        };
        let pairs = fields.iter().map(|field| {
            Ok((
                field.key.value.clone(),
                OptionValue(self.0.clone(), &field.value).text()?,
            ))
        });
        pairs.collect()
    }
}
