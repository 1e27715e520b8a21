//! Translates the `%` patterns of `strftime` and `strptime` for chrono.

use chrono::format::{Item, StrftimeItems};
use datafusion::common::{Result, plan_err};
use manylane_common::join;

/// A format in which `%f` is microseconds and `%g` milliseconds, as in DuckDB, for `chrono`.
pub fn chrono_format(format: &str, is_for_reading: bool) -> Result<String> {
    if is_for_reading && format.split("%%").any(|part| part.contains("%Z")) {
        return plan_err!(
            "%Z, the name of a zone, cannot be read; %z reads an offset such as +01:00"
        );
    }
    let translate = |part: &str| match is_for_reading {
        true => part
            .replace(".%f", "%.f")
            .replace(".%g", "%.f")
            .replace("%z", "%#z"),
        false => part.to_owned(),
    };
    let parts = format
        .split("%%")
        .map(|part| translate(part).replace("%f", "%6f").replace("%g", "%3f"));
    let translated = join(parts, "%%");
    match StrftimeItems::new(&translated).any(|item| item == Item::Error) {
        true => plan_err!("'{format}' is no format of a date; one is '%d/%m/%Y %H:%M:%S'"),
        false => Ok(translated),
    }
}
