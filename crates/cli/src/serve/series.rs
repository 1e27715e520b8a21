//! The flags for time series.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use clap::builder::RangedU64ValueParser;
use manylane_server::TsdbConfig;
use manylane_shell::parse_size;
use manylane_tsdb::Options;

use super::address;

/// Where the system does not tell how much memory is free.
const USUAL_MEMORY_BYTES: usize = 1 << 30;

/// A record of the log has a length of 32 bits.
const MAX_BODY_BYTES: usize = 1 << 30;

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Time series")]
pub struct SeriesArguments {
    /// Where OpenTSDB's clients connect, such as 4242. Any address but loopback needs a password
    #[arg(long, value_name = "ADDR", value_parser = address, requires = "data")]
    tsdb: Option<SocketAddr>,

    /// The folder that keeps the points. SQL has them as tsdb.points
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,

    /// Let all who can reach --tsdb read and write points, without a password
    #[arg(long, requires = "tsdb")]
    tsdb_no_password: bool,

    /// Drop points at this age, such as 36h, 30d, 8w or 2y [default: never]
    #[arg(long, value_name = "AGE", value_parser = age, requires = "data", conflicts_with = "read_only")]
    retention: Option<Duration>,

    /// The most memory for the newest files. Older ones are read for each query [default: a quarter of --memory]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    tsdb_memory: Option<usize>,

    /// Seal the recent points into files once there are so many, or after an hour
    #[arg(long, value_name = "N", default_value_t = 4_000_000, value_parser = count(100_000_000))]
    seal_points: usize,

    /// The most series
    #[arg(long, value_name = "N", default_value_t = 2_000_000, value_parser = count(1_000_000_000))]
    max_series: usize,

    /// The most tags of a point
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = count(1000))]
    max_tags: usize,

    /// The size of the largest body of a request, before and after gzip
    #[arg(long, value_name = "SIZE", default_value = "16MB", value_parser = body_size)]
    max_body: usize,

    /// The most series in an answer
    #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = count(1_000_000_000))]
    max_answer_series: usize,

    /// The most points in an answer
    #[arg(long, value_name = "N", default_value_t = 5_000_000, value_parser = count(1_000_000_000))]
    max_answer_points: usize,

    /// The most clients of --tsdb at once
    #[arg(long, value_name = "N", default_value_t = 800, value_parser = count(1_000_000))]
    tsdb_max_connections: usize,
}

fn count(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

fn body_size(text: &str) -> Result<usize, String> {
    Some(parse_size(text)?)
        .filter(|&size| size <= MAX_BODY_BYTES)
        .ok_or_else(|| "give at most 1GB".to_owned())
}

fn age(text: &str) -> Result<Duration, String> {
    let hours = [('h', 1), ('d', 24), ('w', 7 * 24), ('y', 365 * 24)]
        .into_iter()
        .find_map(|(unit, hours)| {
            let count: u32 = text
                .strip_suffix(unit)?
                .parse()
                .ok()
                .filter(|&count| count > 0)?;
            Some(u64::from(count) * hours)
        });
    hours
        .map(Duration::from_hours)
        .ok_or_else(|| "give hours, days, weeks or years, such as 36h, 30d, 8w or 2y".to_owned())
}

impl SeriesArguments {
    pub fn config(&self) -> Option<TsdbConfig> {
        Some(TsdbConfig {
            address: self.tsdb?,
            is_open: self.tsdb_no_password,
            max_connections: self.tsdb_max_connections,
            max_body_bytes: self.max_body,
            max_answer_series: self.max_answer_series,
            max_answer_points: self.max_answer_points,
        })
    }

    /// `memory` is all that the server may use.
    pub fn options(&self, memory: Option<usize>) -> Option<Options> {
        Some(Options {
            folder: self.data.clone()?,
            retention: self.retention,
            memory_bytes: self
                .tsdb_memory
                .or(memory.map(|all| all / 4))
                .unwrap_or(USUAL_MEMORY_BYTES),
            seal_points: self.seal_points,
            max_series: self.max_series,
            max_tags: self.max_tags,
        })
    }
}
