//! The settings in `~/.aws/config` and `~/.aws/credentials`, as the AWS command line keeps them.

use std::collections::HashMap;
use std::io::ErrorKind;

use configparser::ini::Ini;
use datafusion::common::{Result, config_datafusion_err, config_err};

use super::variable;
use crate::home::expand_home;

#[derive(Default)]
pub(super) struct Profile {
    pub name: String,
    settings: HashMap<String, Option<String>>,
}

impl Profile {
    /// The one that `AWS_PROFILE` names, or else the default, which need not exist.
    pub(super) fn read() -> Result<Self> {
        match Self::find() {
            // With keys from the environment, it could only have added a region or an endpoint.
            Err(_)
                if variable("AWS_ACCESS_KEY_ID").is_some() && variable("AWS_PROFILE").is_none() =>
            {
                Ok(Self::default())
            }
            found => found,
        }
    }

    fn find() -> Result<Self> {
        let chosen = variable("AWS_PROFILE").or(variable("AWS_DEFAULT_PROFILE"));
        let name = chosen.clone().unwrap_or("default".to_owned());
        let in_home = |file| std::env::home_dir().map(|home| home.join(".aws").join(file));
        let mut settings = None;
        for (setting, file, sections) in [
            (
                "AWS_CONFIG_FILE",
                "config",
                vec![
                    format!("profile {name}"),
                    format!("profile \"{name}\""),
                    name.clone(),
                ],
            ),
            (
                "AWS_SHARED_CREDENTIALS_FILE",
                "credentials",
                vec![name.clone()],
            ),
        ] {
            let Some(path) = variable(setting)
                .as_deref()
                .map(expand_home)
                .or(in_home(file))
            else {
                continue;
            };
            let cannot_read =
                |cause| config_datafusion_err!("cannot read '{}': {cause}", path.display());
            let text = match std::fs::read_to_string(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                Err(error) if error.kind() == ErrorKind::PermissionDenied && chosen.is_none() => {
                    continue;
                }
                text => text.map_err(|error| cannot_read(error.to_string()))?,
            };
            let mut parser = Ini::new_cs();
            parser.set_inline_comment_symbols(Some(&[]));
            // An indented line belongs to the setting above it, such as `s3 =`.
            parser.set_multiline(true);
            let mut all = parser.read(text).map_err(cannot_read)?;
            for own in sections.iter().filter_map(|section| all.remove(section)) {
                settings.get_or_insert_with(HashMap::new).extend(
                    own.into_iter()
                        .map(|(name, value)| (name.to_lowercase(), value)),
                );
            }
        }
        if settings.is_none() && chosen.is_some() && variable("AWS_ACCESS_KEY_ID").is_none() {
            return config_err!("AWS_PROFILE names {name}, but ~/.aws has no such profile");
        }
        let settings = settings.unwrap_or_default();
        Ok(Self { name, settings })
    }

    pub(super) fn get(&self, setting: &str) -> Option<&str> {
        let value = self.settings.get(setting)?.as_deref()?.trim();
        (!value.is_empty()).then_some(value)
    }
}
