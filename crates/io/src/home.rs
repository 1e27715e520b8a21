//! Paths that begin in the home folder.

use std::path::PathBuf;

/// `name` as a path, with a `~/` at its start for the home folder.
pub(crate) fn expand_home(name: &str) -> PathBuf {
    let in_home = name.strip_prefix("~/").zip(std::env::home_dir());
    in_home.map_or(name.into(), |(rest, home)| home.join(rest))
}
