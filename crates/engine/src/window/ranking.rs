//! The functions of a row's position in its partition, as segmented scans.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Float64Array, UInt64Array};
use datafusion::common::Result;
use manylane_kernel::ordered::Combine;

use super::chunk::WindowChunk;
use crate::device::pool::DeviceLease;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ranking {
    RowNumber,
    Rank,
    DenseRank,
    PercentRank,
    CumeDist,
    Ntile(u64),
}

/// What came before a chunk, of its first partition.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct RankCarry {
    pub rows: u64,
    /// Whole runs of peers.
    pub peers: u64,
}

impl Ranking {
    pub(super) fn uses_peers(self) -> bool {
        !matches!(self, Self::RowNumber | Self::Ntile(_))
    }

    pub(super) fn needs_size(self) -> bool {
        matches!(self, Self::PercentRank | Self::CumeDist | Self::Ntile(_))
    }

    pub(super) fn evaluate(
        self,
        lease: &mut DeviceLease,
        chunk: &WindowChunk<'_>,
        passed: RankCarry,
    ) -> Result<ArrayRef> {
        let heads = chunk.partitions.heads();
        let mut steps = vec![u64::from(self != Self::DenseRank); chunk.len()];
        if self == Self::DenseRank {
            chunk
                .peers()?
                .iter()
                .for_each(|peers| steps[peers.start] = 1);
            steps[0] += passed.peers;
        } else {
            steps[0] += passed.rows;
        }
        let mut numbers = lease.scan(Combine::AddInt, &steps, &heads)?;
        if matches!(self, Self::Rank | Self::PercentRank | Self::CumeDist) {
            for peers in chunk.peers()?.iter() {
                let shared = numbers[if self == Self::CumeDist {
                    peers.end - 1
                } else {
                    peers.start
                }];
                numbers[peers].fill(shared);
            }
        }
        if !self.needs_size() {
            return Ok(Arc::new(UInt64Array::from(numbers)));
        }
        let sized = chunk.partitions.iter().flat_map(|rows| {
            let size = rows.len() as u64;
            numbers[rows].iter().map(move |&number| (number, size))
        });
        Ok(match self {
            Self::Ntile(tiles) => {
                let tiles = sized.map(|(number, size)| tile(number - 1, size, tiles));
                Arc::new(UInt64Array::from(tiles.collect::<Vec<_>>()))
            }
            _ => {
                let less = u64::from(self == Self::PercentRank);
                let parts = sized
                    .map(|(number, size)| (number - less) as f64 / (size - less).max(1) as f64);
                Arc::new(Float64Array::from(parts.collect::<Vec<_>>()))
            }
        })
    }
}

/// The tile of the row at `position` among `size`. The first tiles have one row more than the others.
fn tile(position: u64, size: u64, tiles: u64) -> u64 {
    let (small, larger) = (size / tiles, size % tiles);
    1 + match position.checked_sub(larger * (small + 1)) {
        Some(past) => larger + past / small,
        None => position / (small + 1),
    }
}
