//! `SET` and `RESET` of settings, in terms that DataFusion can carry out.

use datafusion::common::{Result, config_err};
use datafusion::config::ConfigOptions;
use datafusion::logical_expr::{SetVariable, Statement};
use manylane_common::options::MAX_THREADS;
use manylane_functions::time::Zone;

/// A second name for [`PARTITIONS_SETTING`].
pub(crate) const THREADS_SETTING: &str = "manylane.threads";
/// DataFusion's setting for the number of partitions, which is manylane's number of threads.
pub const PARTITIONS_SETTING: &str = "datafusion.execution.target_partitions";
/// DataFusion's setting for the session's time zone. Without a value, that is UTC.
pub(crate) const ZONE_SETTING: &str = "datafusion.execution.time_zone";

/// The spelling of a zone that Arrow knows.
fn zone_name(name: &str) -> Result<String> {
    const MINUTE: i128 = 60_000_000_000;
    Ok(match Zone::parse(name)? {
        Zone::UTC => "UTC".to_owned(),
        Zone::Named(zone) => zone.name().to_owned(),
        Zone::Fixed(offset) => {
            let (sign, minutes) = (if offset < 0 { '-' } else { '+' }, offset.abs() / MINUTE);
            format!("{sign}{:02}:{:02}", minutes / 60, minutes % 60)
        }
    })
}

/// Checks the number of threads or the time zone in a `SET`, and turns a `RESET` into a `SET` of the value in `initial`.
pub fn translate_setting(statement: &mut Statement, initial: &ConfigOptions) -> Result<()> {
    if let Statement::ResetVariable(reset) = statement
        && (reset.variable.starts_with("manylane.")
            || initial
                .entries()
                .iter()
                .any(|entry| entry.key == reset.variable && entry.value.is_some()))
    {
        let key = if reset.variable == THREADS_SETTING {
            PARTITIONS_SETTING
        } else {
            &reset.variable
        };
        let entry = initial.entries().into_iter().find(|entry| entry.key == key);
        *statement = Statement::SetVariable(SetVariable {
            variable: key.to_owned(),
            value: entry.and_then(|entry| entry.value).unwrap_or_default(),
        });
    } else if let Statement::SetVariable(set) = statement
        && [THREADS_SETTING, PARTITIONS_SETTING].contains(&&*set.variable)
    {
        // To DataFusion, 0 means one for each core.
        let least = usize::from(set.variable == THREADS_SETTING);
        if !set
            .value
            .parse()
            .is_ok_and(|count| (least..=MAX_THREADS).contains(&count))
        {
            return config_err!(
                "{} must be a number from {least} to {MAX_THREADS}",
                set.variable
            );
        }
        set.variable = PARTITIONS_SETTING.to_owned();
    } else if let Statement::SetVariable(set) = statement
        && set.variable == ZONE_SETTING
    {
        set.value = zone_name(&set.value)?;
    }
    Ok(())
}
